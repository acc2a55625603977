import hashlib

import pytest

from zsl_runtime.readers.sample_ref import SampleRef, compute_fingerprints

CONTENT = b"encoded image"


@pytest.fixture
def image_path(tmp_path):
    path = tmp_path / "image.jpg"
    path.write_bytes(CONTENT)
    return path


def test_fingerprint_of_whole_file_is_sha256_prefix(image_path):
    """Bundles store these fingerprints, so they must never change."""
    fingerprints = compute_fingerprints([SampleRef(image_path)])
    assert fingerprints.dtype == "<u8"
    assert fingerprints.tobytes() == hashlib.sha256(CONTENT).digest()[:8]


def test_fingerprint_depends_on_frame_index_and_box(image_path):
    refs = [
        SampleRef(image_path, frame_index=frame_index, box=box)
        for frame_index in (0, 1, 2)
        for box in (None, (0, 0, 8, 8), (0, 0, 8, 9), (0.5, 0, 8, 8))
    ]
    assert len(set(compute_fingerprints(refs))) == len(refs)


def test_fingerprint_ignores_path_stream_id_and_coordinate_type(image_path):
    copy_path = image_path.with_name("copy.jpg")
    copy_path.write_bytes(CONTENT)
    refs = [
        SampleRef(image_path, box=(0, 0, 8, 8)),
        SampleRef(str(copy_path), box=(0.0, 0.0, 8.0, 8.0), stream_id="camera"),
    ]
    assert len(set(compute_fingerprints(refs))) == 1


def test_fingerprint_of_missing_file_is_zero(tmp_path):
    assert compute_fingerprints([SampleRef(tmp_path / "missing.jpg")]).tolist() == [0]
