"""The table of devices. Emulated ones run all of their code, but on the CPU provider."""

import json
from types import SimpleNamespace

import pytest

from tests.support.fake_cuda import emulate_cuda, emulate_provider
from tests.support.synthetic import list_photos
from zsl_runtime import DeviceError, Predictor
from zsl_runtime.backends import cuda_driver, openvino, providers
from zsl_runtime.backends.sessions import OnnxSession, Provider, import_onnxruntime
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.bundle.manifest import InputSpec

FP16_SPEC = InputSpec(kind="image", feature_dim=384, image_size=224, precision="fp16")


def assert_matches_cpu(photo_directory, predictor):
    paths = [*list_photos(photo_directory / "test")[::3], "absent.jpg"]
    expected = Predictor(photo_directory / "model.zsl", "cpu").predict_batch(paths)
    actual = predictor.predict_batch(paths)
    assert actual.nearest.tolist() == expected.nearest.tolist()
    assert actual.confidence == pytest.approx(expected.confidence, abs=1e-3)
    assert actual.errors == expected.errors
    assert predictor.predict(paths[1]).confidence == pytest.approx(expected.confidence[1], abs=1e-3)


@pytest.mark.parametrize(
    ("device", "batch_size", "cuda_graphs"),
    [
        ("cuda", None, False),
        ("cuda", 1, False),
        ("cuda", 7, False),
        ("cuda", 7, True),
        ("tensorrt", 8, False),
        ("coreml", 5, False),
    ],
)
def test_emulated_device_matches_cpu(photo_directory, monkeypatch, device, batch_size, cuda_graphs):
    emulate_cuda(monkeypatch)
    emulate_provider(monkeypatch, "coreml")
    predictor = Predictor(
        photo_directory / "model.zsl", device, batch_size=batch_size, cuda_graphs=cuda_graphs
    )
    assert predictor.device == device
    assert predictor.pipeline.batch_size == (batch_size or providers.MAX_CUDA_BATCH_SIZE)
    assert_matches_cpu(photo_directory, predictor)


def test_load_halves_batch_size_until_buffers_fit(photo_directory, monkeypatch):
    driver = emulate_cuda(monkeypatch, total_bytes=2 * 10 * 64 * 64 * 3)
    predictor = Predictor(photo_directory / "model.zsl", "cuda", batch_size=32)
    assert predictor.pipeline.batch_size == 8
    assert_matches_cpu(photo_directory, predictor)
    assert len(driver.allocations) == 4  # two slots, and none of the failed attempts


@pytest.mark.parametrize(("free_mb", "expected"), [(8000, 64), (500, 16), (100, 4), (1, 1)])
def test_choose_batch_size_follows_free_memory(monkeypatch, free_mb, expected):
    driver = emulate_cuda(monkeypatch, total_bytes=8000 << 20)
    driver.allocations[0] = range((8000 - free_mb) << 20)
    assert providers.choose_batch_size("cuda", b"", FP16_SPEC) == expected
    assert providers.choose_batch_size("tensorrt", b"", FP16_SPEC) == 64  # one cached engine


def test_get_memory_info_counts_page_cache_as_free_on_jetson(monkeypatch, tmp_path):
    path = tmp_path / "meminfo"
    path.write_text("MemFree: 1 kB\nMemAvailable:    3 kB\n")
    emulate_cuda(monkeypatch, total_bytes=5000)
    assert cuda_driver.get_memory_info(path) == (5000, 5000)
    emulate_cuda(monkeypatch, total_bytes=5000, is_integrated=True)
    assert cuda_driver.get_memory_info(path) == (3072, 5000)


def test_tensorrt_engine_cache_depends_on_weights(caplog):
    def create_options(graph):
        config = providers.EncoderConfig(graph, FP16_SPEC, batch_size=16)
        return providers.create_tensorrt_provider(config).options

    options = create_options(b"a")
    assert options == create_options(b"a")
    assert options["trt_engine_cache_path"] != create_options(b"b")["trt_engine_cache_path"]
    assert options["trt_profile_min_shapes"] == "pixels:1x224x224x3"
    assert options["trt_profile_max_shapes"] == "pixels:16x224x224x3"
    assert "Building a TensorRT engine" in caplog.text


def test_openvino_matches_cpu_or_raises(photo_directory):
    """The plugin has no device on a processor that is not Intel's."""
    if providers.is_compiled_in("openvino") or openvino.find_plugin_device():
        assert_matches_cpu(photo_directory, Predictor(photo_directory / "model.zsl", "openvino"))
    else:
        with pytest.raises(DeviceError, match="supports only Intel"):
            Predictor(photo_directory / "model.zsl", "openvino")


def test_openvino_uses_fp16_only_for_fp16_bundle_on_gpu(monkeypatch):
    def get_properties(device_name):
        device = SimpleNamespace(ep_metadata={"ov_device": device_name})
        monkeypatch.setattr(openvino, "find_plugin_device", lambda: device)
        config = providers.EncoderConfig(b"", FP16_SPEC, batch_size=4, threads=3)
        (provider,) = providers.DEVICES["openvino"].create_providers(config)
        assert provider.plugin_device is device
        return json.loads(provider.options["load_config"])

    assert get_properties("GPU.1") == {"GPU": {"INFERENCE_PRECISION_HINT": "f16"}}
    assert get_properties("CPU") == {
        "CPU": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "3"}
    }


def test_session_selects_plugin_by_device(photo_directory):
    graph = Bundle.load(photo_directory / "model.zsl").files["encoder.onnx"]
    device = import_onnxruntime().get_ep_devices()[0]
    session = OnnxSession(graph, "encoder", providers=(Provider(device.ep_name, {}, device),))
    assert session.session.get_providers()[0] == device.ep_name


def test_session_rejects_provider_that_takes_no_node(photo_directory):
    graph = Bundle.load(photo_directory / "model.zsl").files["encoder.onnx"]
    # This provider has no standard operator. Only the CPU wheel has it.
    is_listed = "AzureExecutionProvider" in import_onnxruntime().get_available_providers()
    with pytest.raises(DeviceError, match="supports no operator" if is_listed else "not start"):
        OnnxSession(graph, "encoder", providers=(Provider("AzureExecutionProvider", {}),))
