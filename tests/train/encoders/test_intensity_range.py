import numpy as np
import pytest
from PIL import Image

from zsl_runtime.readers.sample_ref import SampleRef
from zsl_train.encoders.intensity import learn_intensity_range

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
PHOTO = (255 * RAMP).astype(np.uint8)
THERMAL = (7800 + 400 * RAMP).astype(np.uint16)
FULL_RANGE = (65535 * RAMP).astype(np.uint16)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([PHOTO] * 3, None),
        ([THERMAL] * 3, (7800, 8200)),
        ([PHOTO, PHOTO, THERMAL], (7800, 8200)),
        ([PHOTO, PHOTO, FULL_RANGE], None),
    ],
    ids=["8-bit", "thermal", "thermal minority", "16-bit minority"],
)
def test_learn_intensity_range_measures_high_bit_depth_images(tmp_path, frames, expected):
    refs = [SampleRef(tmp_path / f"{index}.png") for index in range(len(frames))]
    for ref, frame in zip(refs, frames, strict=True):
        Image.fromarray(frame).save(ref.source)
    assert learn_intensity_range([*refs, SampleRef(tmp_path / "missing.png")]) == expected
