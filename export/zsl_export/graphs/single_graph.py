"""A bundle as one `.onnx` file and a JSON sidecar, for programs in any language."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np
import onnx

from zsl_export.graphs.merge import OUTPUT_NAMES, merge_graphs
from zsl_export.parity import ParityError
from zsl_runtime.backends.loading import create_self_test_pixels
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import InputSpec
from zsl_runtime.errors import InputError
from zsl_runtime.predictor import Predictor
from zsl_runtime.utils.files import is_foreign_json, lock_output, write_atomically

_TOLERANCE = 0.01  # absolute and relative
_SIDECAR_KEYS = ("input", "outputs", "labels", "seen", "sha256")


def _describe_input(spec: InputSpec) -> dict[str, object]:
    if not spec.has_encoder:
        return {
            "name": "features",
            "type": "float32",
            "shape": ["batch", spec.feature_dim],
            "columns": spec.columns,
        }
    batch_size = 1 if spec.precision == "int8" else "batch"
    scaling = ""
    if spec.intensity_range:
        black, white = spec.intensity_range
        scaling = f"Map values of over 8 bits linearly from {black} (0) to {white} (255), clipped. "
    return {
        "name": "pixels",
        "type": "uint8",
        "shape": [batch_size, spec.image_size, spec.image_size, 3],
        "resize": f"{scaling}Apply EXIF orientation, convert to sRGB on white, and stretch the "
        "whole image to the input size with antialiased bicubic filtering. Do not "
        "crop or normalise.",
    }


def _check_parity(session: OnnxSession, predictor: Predictor, spec: InputSpec) -> None:
    if spec.has_encoder:
        sample = create_self_test_pixels(spec.image_size)
    else:
        sample = np.ones((1, spec.feature_dim), np.float32)
    *_, confidence, novelty = session(pixels=sample, features=sample)
    predictions = predictor.predict_batch(sample)
    expected = [predictions.confidence, predictions.novelty]
    if not np.allclose([confidence, novelty], expected, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise ParityError("The single graph disagrees with the bundle, so it was not written.")


def write_single_graph(bundle: Bundle, path: Path) -> None:
    """Write the merged graph to `path`, and its labels and input format to a `.json` beside it."""
    if (monitor := bundle.manifest.input.monitor) and monitor.window > 1:
        raise InputError(
            f"A single graph has no state for a window of {monitor.window} rows. Export a .zsl "
            "bundle, or train without --window."
        )
    sidecar_path = path.with_suffix(".json")
    with lock_output(path), lock_output(sidecar_path):
        if is_foreign_json(sidecar_path, _SIDECAR_KEYS):
            raise InputError(
                f"The labels would overwrite {sidecar_path}, which zsl did not write. "
                "Move it, or choose another name."
            )
        _write_graph_and_sidecar(bundle, path, sidecar_path)


def _write_graph_and_sidecar(bundle: Bundle, path: Path, sidecar_path: Path) -> None:
    predictor = Predictor(bundle, "cpu")
    content = merge_graphs(bundle, predictor.pipeline.get_rule("gzsl"))
    onnx.checker.check_model(content)
    _check_parity(OnnxSession(content, str(path)), predictor, bundle.manifest.input)
    sidecar = {
        "input": _describe_input(bundle.manifest.input),
        "outputs": OUTPUT_NAMES,
        "labels": bundle.bank.names,
        "seen": bundle.bank.seen.tolist(),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    write_atomically(path, content)
    write_atomically(sidecar_path, msgspec.json.format(msgspec.json.encode(sidecar)))
