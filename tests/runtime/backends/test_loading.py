"""Device selection and the self-test, on a machine without a GPU."""

import subprocess

import numpy as np
import pytest

from tests.support.commands import get_venv_python
from tests.support.synthetic import list_photos
from zsl_runtime import DeviceError, InputError, Predictor
from zsl_runtime.backends import diagnostics, providers
from zsl_runtime.backends.device_sessions import HostSession
from zsl_runtime.backends.loading import run_self_test
from zsl_runtime.backends.sessions import OnnxSession
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.inference.pipeline import PredictionOptions

requires_no_gpu = pytest.mark.skipif(
    bool(diagnostics.list_gpu_names()), reason="this machine has a GPU"
)
# With a GPU reported, onnxruntime itself tries to start its provider, and fails.
STUB_GPU_CODE = """
from zsl_runtime.backends import cuda_driver, diagnostics
cuda_driver.list_gpus = lambda: [cuda_driver.Gpu("GPU", 87)]
cuda_driver.get_memory_info = lambda: cuda_driver.MemoryInfo(1 << 30, 1 << 30)
diagnostics.get_tensorrt_version = lambda: 10
"""


@requires_no_gpu
@pytest.mark.parametrize("device", ["cuda", "tensorrt", "coreml"])
def test_unavailable_device_raises_device_error(photo_directory, device):
    if device == "coreml" and providers.is_compiled_in(device):
        pytest.skip("this machine has CoreML")
    with pytest.raises(DeviceError, match=f"'{device}' cannot be used"):
        Predictor(photo_directory / "model.zsl", device)
    with pytest.raises(DeviceError, match="int8"):
        Predictor(photo_directory / "fast.zsl", device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer of at least 1, not 0"),
        ({"batch_size": 2.5}, "not 2.5"),
        ({"batch_size": True}, "not True"),
        ({"device": "gpu"}, "must be auto, cpu, cuda, tensorrt, openvino or coreml, not 'gpu'"),
        ({"decoder": "opencv"}, "must be pillow or nvimgcodec, not 'opencv'"),
        ({"device": "cpu", "decoder": "nvimgcodec"}, "needs the device cuda or tensorrt"),
    ],
)
def test_invalid_option_raises_input_error(photo_directory, options, message):
    with pytest.raises(InputError, match=message):
        Predictor(photo_directory / "model.zsl", **options)


@requires_no_gpu
def test_gpu_decoder_prevents_fallback_to_cpu(photo_directory):
    with pytest.raises(DeviceError, match="'cuda' cannot be used"):
        Predictor(photo_directory / "model.zsl", "auto", decoder="nvimgcodec")


def test_batch_size_limits_batches_of_rows(table_directory, synthetic_data):
    rows = synthetic_data.test[0][:20]
    predictor = Predictor(table_directory / "model.zsl", batch_size=np.int64(8))
    assert [len(batch.names) for batch in predictor.batch_samples(rows)] == [8, 8, 4]
    expected = Predictor(table_directory / "model.zsl").predict_batch(rows)
    assert predictor.predict_batch(rows).confidence == pytest.approx(expected.confidence, abs=1e-5)


def test_batch_size_is_bounded_by_pixel_memory(photo_directory):
    predictor = Predictor(photo_directory / "model.zsl", "cpu", batch_size=10**9)
    assert predictor.pipeline.batch_size * 64 * 64 * 3 <= 1 << 28


@pytest.mark.parametrize("bundle_name", ["model.zsl", "fast.zsl", "cascade.zsl"])
def test_cpu_results_do_not_depend_on_batch_size(photo_directory, bundle_name):
    paths = list_photos(photo_directory / "test")[::4][:23]
    reference = Predictor(photo_directory / bundle_name, "cpu", batch_size=1)
    expected = reference.predict_batch(paths)
    predictor = Predictor(photo_directory / bundle_name, "cpu", batch_size=10)
    assert predictor.pipeline.batch_size == 10
    (oversized_batch,) = predictor.preprocessor.batch_samples(paths, len(paths))
    for actual in (
        predictor.predict_batch(paths),
        predictor.pipeline.predict(oversized_batch, PredictionOptions(), low_latency=True),
    ):
        assert actual.nearest.tolist() == expected.nearest.tolist()
        assert actual.confidence == pytest.approx(expected.confidence, abs=1e-4)
    expected_embeddings = reference.embed(reference.batch_samples(paths), strict=True).embeddings
    actual_embeddings = predictor.pipeline.embed(oversized_batch).embeddings
    assert actual_embeddings == pytest.approx(expected_embeddings, abs=1e-4)


def test_run_self_test_detects_incorrect_features(photo_directory):
    bundle = Bundle.load(photo_directory / "model.zsl")
    session = OnnxSession(bundle.files["encoder.onnx"], "encoder")
    run_self_test(HostSession(session), bundle, 2)
    inputs = []
    for faulty_session in (
        lambda pixels: inputs.append(pixels) or session(pixels=inputs[0]),
        lambda pixels: [session(pixels=pixels)[0] * [[1], [-1]]],
        lambda pixels: [session(pixels=pixels)[0] * np.nan],
        lambda pixels: session(pixels=pixels // 2),
    ):
        with pytest.raises(DeviceError, match="self-test"):
            run_self_test(HostSession(faulty_session), bundle, 2)


@requires_no_gpu
def test_gpu_wheel_reports_missing_driver(photo_directory, tmp_path):
    python = get_venv_python("gpu")

    def run_cli(*arguments, setup_code=""):
        command = [python, "-I", "-c", f"{setup_code}\nimport zsl_cli.__main__", *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    photo = list_photos(photo_directory / "test")[0]
    arguments = ("predict", photo_directory / "model.zsl", photo, "--device")
    for device in ("cuda", "tensorrt"):
        for setup_code in ("", STUB_GPU_CODE):
            process = run_cli(*arguments, device, setup_code=setup_code)
            assert (process.returncode, process.stdout) == (2, ""), process.stderr
            assert "NVIDIA driver: not found" in process.stderr
            assert "Traceback" not in process.stderr
    process = run_cli(*arguments, "auto")
    assert process.returncode == 0
    assert "Using the CPU" in process.stderr
    assert "Device: cpu" in process.stderr
    process = run_cli("doctor")
    assert process.returncode == 1
    assert "Install NVIDIA's driver" in process.stdout
