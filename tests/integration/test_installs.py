"""zsl as users install it, run from outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv

import numpy as np
import pandas as pd
import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image

from tests.support.commands import ROOT, get_venv_python, run_zsl
from tests.support.plant import SENSORS, simulate_plant
from tests.support.serving import (
    TIMEOUT_SECONDS,
    assert_records_match,
    encode_multipart,
    format_request,
    run_server,
    run_server_process,
)
from tests.support.synthetic import list_photos, write_rows
from zsl_export import export
from zsl_runtime import Predictor
from zsl_runtime.bundle.archive import Bundle
from zsl_train import train

FORMAT_1_DIRECTORY = ROOT / "tests" / "stored" / "format-1"


class Venv:
    """A venv from `.ci/create-venvs`. Its interpreter runs isolated from the checkout."""

    def __init__(self, name):
        self.python = get_venv_python(name)

    def run_python(self, *arguments, status=0):
        command = [self.python, "-I", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        return process

    def run_zsl(self, *arguments, status=0):
        return self.run_python("-m", "zsl_cli", *arguments, status=status)

    def predict_records(self, *arguments):
        lines = self.run_zsl("predict", *arguments, "--json").stdout.splitlines()
        return [json.loads(line) for line in lines]

    def get_versions(self):
        code = """
import importlib.metadata, json
print(json.dumps({package.name.lower().replace("_", "-"): package.version
                  for package in importlib.metadata.distributions()}))
"""
        return json.loads(self.run_python("-c", code).stdout)


@pytest.fixture
def environment(request):
    return Venv(request.param)


def use_venvs(*names):
    return pytest.mark.parametrize("environment", names, indirect=True)


@pytest.fixture(scope="module")
def text_bundle_path(synthetic_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")
    names_path = write_rows(directory / "names.txt", [[name] for name in synthetic_data.classes])
    run = train(
        synthetic_data.train, names_path, text_encoder="sentence-transformers/all-MiniLM-L6-v2"
    )
    return export(run, directory / "model.zsl", with_text_encoder=True).path


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_exports_and_evaluates(
    photo_directory, encoder_name, tmp_path, source
):
    def run_command(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    venv_directory = tmp_path / "venv"
    venv.create(venv_directory)
    python = venv_directory / "bin" / "python"
    zsl = venv_directory / "bin" / "zsl"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    # Reuse this environment's gigabytes of dependencies. Python does not process the .pth files
    # of a directory added this way, so the editable install of zsl stays out of sys.path.
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    module_path = run_command(python, "-c", "import zsl_runtime; print(zsl_runtime.__file__)")
    assert module_path.startswith(str(site_packages))

    data_arguments = [photo_directory / "train", "--classes", photo_directory / "classes.csv"]
    encoder_options = ["--encoder", encoder_name, "--image-size", 64]
    run_command(zsl, "train", *data_arguments, *encoder_options, "--out", "run")
    run_command(zsl, "export", "run", "--out", "model.zsl", "--optimize", "cpu", "--max-drop", 10)
    stdout = run_command(
        zsl, "evaluate", "model.zsl", photo_directory / "test", "--json", "--report", "report.html"
    )
    assert json.loads(stdout)["h"] > 60


@use_venvs("cpu", "gpu", "text", "heic", "parquet", "ray", "serve", "oldest")
def test_device_extras_install_no_training_libraries(environment):
    assert not {"torch", "onnx", "transformers"} & set(environment.get_versions())


@use_venvs("oldest")
def test_oldest_venv_has_declared_lower_bounds(environment):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python_version = project["requires-python"].removeprefix(">=")
    assert environment.run_python("--version").stdout.startswith(f"Python {python_version}.")
    extras = project["optional-dependencies"]
    installed_versions = environment.get_versions()
    requirements = list(project["dependencies"])
    for extra in ("cpu", "text", "heic", "parquet", "serve", "video", "openvino"):
        requirements += extras[extra]
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not marker.evaluate({"python_version": python_version}):
            continue
        (lower_bound,) = requirement.specifier
        expected = Version(lower_bound.version.removesuffix(".*"))
        assert Version(installed_versions[requirement.name]) == expected, requirement


@use_venvs("cpu", "oldest")
@pytest.mark.parametrize("bundle_name", ["model.zsl", "fast.zsl", "cascade.zsl"])
def test_runtime_commands_run_without_torch(environment, photo_directory, tmp_path, bundle_name):
    original_path = photo_directory / bundle_name
    edited_path = tmp_path / "model.zsl"
    classes_path = photo_directory / "classes.csv"
    test_directory = photo_directory / "test"
    environment.run_zsl("classes", "remove", original_path, "colour 001", "--out", edited_path)
    environment.run_zsl(
        "classes", "add", edited_path, "--classes", classes_path, "--out", edited_path
    )
    records = environment.predict_records(edited_path, test_directory)
    predictions = Predictor(original_path).predict_many(list_photos(test_directory))
    mismatch_count = sum(
        record["nearest"] != prediction.nearest
        for record, prediction in zip(records, predictions, strict=True)
    )
    assert mismatch_count <= 2
    environment.run_zsl("adapt", edited_path, test_directory, "--out", edited_path)
    process = environment.run_zsl("export", photo_directory / "run", "--out", edited_path, status=2)
    assert "[train,cpu]" in process.stderr


@use_venvs("oldest")
def test_monitor_runs_on_oldest_python(environment, monitor_directory):
    arguments = ["predict", monitor_directory / "model.zsl", monitor_directory / "faults.csv"]
    arguments.append("--events")
    assert environment.run_zsl(*arguments).stdout == run_zsl(*arguments).stdout


@use_venvs("cpu", "oldest")
def test_help_has_no_markup_escapes(environment):
    assert " [default: local]" in environment.run_zsl("predict", "--help").stdout


@use_venvs("cpu", "oldest")
def test_table_layout_is_independent_of_rich_version(environment, table_directory):
    arguments = ["classes", "list", table_directory / "model.zsl"]
    assert environment.run_zsl(*arguments).stdout == run_zsl(*arguments).stdout


@use_venvs("oldest")
def test_stored_cascade_runs_on_onnxruntime_1_23_0(environment, tmp_path):
    assert environment.get_versions()["onnxruntime"] == "1.23.0"
    model_path = FORMAT_1_DIRECTORY / "cascade.zsl"
    for index, case in enumerate(json.loads((FORMAT_1_DIRECTORY / "cascade.json").read_text())):
        Image.new("RGB", (64, 64), tuple(case["colour"])).save(tmp_path / f"{index}.png")
    records = environment.predict_records(model_path, tmp_path)
    predictions = Predictor(model_path).predict_many(sorted(tmp_path.iterdir()))
    for record, prediction in zip(records, predictions, strict=True):
        assert record["nearest"] == prediction.nearest
        assert record["confidence"] == pytest.approx(prediction.confidence, abs=0.01)


@pytest.mark.xdist_group("text_bundle")
@use_venvs("text", "oldest")
def test_text_extra_adds_classes_by_name(environment, text_bundle_path, tmp_path):
    names = ["Black tern", "a brown bird that lives in hedges " * 40 + "or a locomotive"]
    names_path = write_rows(tmp_path / "names.txt", [[name] for name in names])
    arguments = ["classes", "add", text_bundle_path, "--classes", names_path]
    environment.run_zsl(*arguments, "--out", tmp_path / "actual.zsl")
    run_zsl(*arguments, "--out", tmp_path / "expected.zsl")
    actual = Bundle.load(tmp_path / "actual.zsl").bank.classes
    expected = Bundle.load(tmp_path / "expected.zsl").bank.classes
    assert len(actual) == len(Bundle.load(text_bundle_path).bank.classes) + 2
    for actual_class, expected_class in zip(actual[-2:], expected[-2:], strict=True):
        assert actual_class.description == pytest.approx(expected_class.description, abs=1e-4)


@pytest.mark.parametrize(
    ("environment", "suffix"),
    [("heic", ".heic"), ("oldest", ".heic"), ("cpu", ".avif"), ("oldest", ".avif")],
    indirect=["environment"],
)
def test_predict_reads_heic_and_avif(environment, photo_directory, tmp_path, suffix):
    jpeg_path = list_photos(photo_directory / "test")[0]
    converted_path = tmp_path / f"photo{suffix}"
    with Image.open(jpeg_path) as image:
        if suffix == ".heic":
            pytest.importorskip("pillow_heif").from_pillow(image).save(converted_path, quality=95)
        else:
            image.save(converted_path, quality=95)
    model_path = photo_directory / "model.zsl"
    expected, actual = environment.predict_records(model_path, jpeg_path, converted_path)
    assert actual["status"] != "error"
    assert actual["nearest"] == expected["nearest"]


@use_venvs("parquet", "oldest")
def test_parquet_extra_matches_csv(environment, table_directory, tmp_path):
    csv_path = table_directory / "samples.csv"
    pd.read_csv(csv_path).to_parquet(tmp_path / "samples.parquet")
    expected, actual = (
        environment.predict_records(table_directory / "model.zsl", path)
        for path in (csv_path, tmp_path / "samples.parquet")
    )
    assert [record["nearest"] for record in actual] == [record["nearest"] for record in expected]


@pytest.mark.xdist_group("ray")
@use_venvs("ray")
def test_ray_extra_matches_local_engine(environment, monitor_directory, tmp_path):
    # The model has a window, which spans the batches that the workers receive.
    rows = simulate_plant("bd", 2500, 0).tolist()
    path = write_rows(tmp_path / "rows.csv", [SENSORS, *rows])
    arguments = ["predict", monitor_directory / "model.zsl", path, "--keep-columns", "s0"]
    expected = environment.run_zsl(*arguments).stdout
    assert environment.run_zsl(*arguments, "--engine", "ray").stdout == expected


@use_venvs("cpu")
def test_serve_names_its_extra(environment, table_directory):
    process = environment.run_zsl("serve", table_directory / "model.zsl", "--port", 0, status=2)
    assert "pip install '.[serve]'" in process.stderr


@use_venvs("serve", "oldest")
def test_serve_extra_answers_and_drains(environment, cascade_path, photo_directory):
    paths = list_photos(photo_directory / "test")[::80]
    expected = [item.nearest for item in Predictor(cascade_path).predict_many(paths)]
    command = [environment.python, "-I", "-m", "zsl_cli"]
    with run_server_process(command, cascade_path, "--timeout", 2) as (process, client):
        stalled_connection = client.open_socket(format_request(b"", 1))
        body, headers = encode_multipart(*((path.name, path.read_bytes()) for path in paths))
        records = client.post("/predict?top_k=2", body, headers).parse_json()
        assert [record["nearest"] for record in records] == expected
        for path in ("/", "/static/index.js", "/openapi.json", "/metrics", "/v2/models/cascade"):
            assert client.get(path).status == 200
        assert client.get("/missing").get_error(404)
        process.terminate()
        with stalled_connection:
            assert stalled_connection.recv(12) == b"HTTP/1.1 408"
        assert process.wait(TIMEOUT_SECONDS) == 0


@use_venvs("tritonclient")
@pytest.mark.parametrize("modality", ["images", "rows"])
def test_tritonclient_works_with_default_settings(
    environment, modality, cascade_path, photo_directory, monitor_directory, tmp_path
):
    model_path = cascade_path
    samples = paths = list_photos(photo_directory / "test")[::40]
    if modality == "rows":
        model_path = monitor_directory / "model.zsl"
        samples = simulate_plant("bd", 8, 0)
        paths = [tmp_path / "rows.npy"]
        np.save(paths[0], samples)
    script_path = ROOT / "tests" / "support" / "triton_client.py"
    with run_server(model_path) as client:
        process = environment.run_python(
            script_path, f"127.0.0.1:{client.port}", model_path.stem, *paths
        )
    result = json.loads(process.stdout)
    expected = Predictor(model_path).predict_batch(samples, top_k=2)
    assert result["nearest"] == [prediction.nearest for prediction in expected]
    assert result["confidence"] == pytest.approx(expected.confidence, abs=1e-4)
    assert_records_match(result["records"], expected)
    assert "no model 'missing'" in result["error"]
