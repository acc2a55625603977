"""The GPU suite, which `make gpu` runs. Each metric must match the CPU's, within noise."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.methods import VARIANTS, fit_variant
from tests.support.synthetic import list_photos
from zsl_export import export
from zsl_runtime import Predictor, evaluate
from zsl_runtime.backends.cuda_driver import DeviceArray, get_memory_info
from zsl_runtime.backends.diagnostics import diagnose_environment
from zsl_runtime.backends.providers import is_compiled_in
from zsl_train import train

if not os.environ.get("ZSL_REQUIRE_GPU"):
    pytestmark = pytest.mark.skipif(
        not (torch.cuda.is_available() and is_compiled_in("cuda")),
        reason="there is no GPU, or onnxruntime-gpu is not installed",
    )
# PyPI's aarch64 wheel has no TensorRT provider.
CUDA_DEVICES = ["cuda"] if platform.machine() == "aarch64" else ["cuda", "tensorrt"]


@pytest.mark.parametrize(("method", "variant"), VARIANTS, ids=str)
def test_train_on_cuda_matches_cpu(synthetic_data, method, variant):
    cpu_run = fit_variant(synthetic_data, method, variant, device="cpu")
    cuda_run = fit_variant(synthetic_data, method, variant, device="cuda")
    # The devices draw different random numbers.
    tolerance = 15 if cpu_run.head.method.iterative else 2
    expected = cpu_run.manifest.validation["zsl"]
    assert cuda_run.manifest.validation["zsl"] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("method", ["auto", "vit-zsl"])
def test_train_and_export_images_on_cuda(photo_directory, encoder_name, tmp_path, method):
    run = train(
        photo_directory / "train",
        photo_directory / "classes.csv",
        method=method,
        settings={"steps": 10, "head_steps": 300, "rate": 0.02} if method == "vit-zsl" else {},
        encoder=encoder_name,
        image_size=64,
        device="cuda",
    )
    export(run, tmp_path / "model.zsl", optimize="cpu", max_drop=20, device="cuda")
    assert evaluate(tmp_path / "model.zsl", photo_directory / "test").to_dict()["zsl"] > 50


@pytest.fixture(scope="module", params=[None, "gpu"], ids=["plain", "gpu"])
def model_path(request, photo_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "model.zsl"
    return export(photo_directory / "run", path, optimize=request.param, max_drop=5).path


@pytest.mark.parametrize("device", CUDA_DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 1},
        {"batch_size": 7, "cuda_graphs": True},
        {"decoder": "nvimgcodec"},
        {"decoder": "nvimgcodec", "batch_size": 7, "cuda_graphs": True},
    ],
    ids=str,
)
def test_predict_on_gpu_matches_cpu(photo_directory, model_path, device, options):
    image_paths = [*list_photos(photo_directory / "test"), photo_directory / "classes.csv"]
    predictor = Predictor(model_path, device, **options)
    actual = predictor.predict_batch(image_paths)
    expected = Predictor(model_path, "cpu").predict_batch(image_paths)
    assert predictor.device == device
    assert (actual.nearest == expected.nearest).mean() > 0.98
    assert actual.errors == expected.errors
    with ThreadPoolExecutor(8) as pool:
        confidences = [
            result.confidence for result in pool.map(predictor.predict, image_paths[:64])
        ]
    assert confidences == pytest.approx(actual.confidence[:64], abs=0.05)


def test_predict_rows_on_cuda_matches_cpu(table_directory, synthetic_data):
    rows = synthetic_data.test[0]
    actual = Predictor(table_directory / "model.zsl", "cuda").predict_batch(rows)
    expected = Predictor(table_directory / "model.zsl", "cpu").predict_batch(rows)
    assert (actual.nearest == expected.nearest).mean() > 0.99


def test_batch_size_halves_when_gpu_is_full(photo_directory, model_path):
    Predictor(model_path, "cuda", batch_size=1)  # loads the libraries, which need memory too
    ballast = DeviceArray.allocate((get_memory_info().free - (300 << 20),), np.uint8)
    predictor = Predictor(model_path, "cuda", batch_size=1 << 14)  # its two slots need 392 MiB
    assert predictor.pipeline.encoder.batch_size < 1 << 14
    assert not predictor.predict_batch(list_photos(photo_directory / "test")).errors
    del ballast


def test_doctor_finds_no_problem():
    findings = diagnose_environment()
    assert not [finding for finding in findings if finding.fix]
    assert any("which the wheel supports" in finding.state for finding in findings)
