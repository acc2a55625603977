"""Shared fixtures. Trained ones are built in a subprocess, so that this file imports no torch."""

import logging
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support.browser import browser  # noqa: F401
from tests.support.commands import ROOT
from tests.support.forking import run_forked
from tests.support.synthetic import create_synthetic_data
from zsl_runtime import Predictor

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def build_fixture(name, tmp_path_factory):
    """Return the directory of a trained fixture, which all xdist workers share and none changes."""
    root = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        root = root.parent
    directory = root / f"{name}-fixture"
    marker_path = root / f"{name}-fixture.complete"
    with FileLock(root / f"{name}-fixture.lock"):
        if not marker_path.exists():
            directory.mkdir()  # fails if another worker's build has failed
            process = run_forked("tests.support.training", [name, directory], cwd=ROOT)
            assert process.returncode == 0, process.stderr
            marker_path.touch()
    return directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ZSL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def restore_logging():
    """Undo the handlers that the CLI installs when it runs in this process."""
    yield
    for name in ("zsl", "zsl_runtime", "zsl_train", "zsl_export"):
        logger = logging.getLogger(name)
        logger.handlers = []
        logger.propagate = True
        logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def data_directory():
    """The public data sets that `docs/benchmarks.md` describes."""
    if not os.environ.get("ZSL_DATA"):
        pytest.skip("ZSL_DATA does not name a directory of real data")
    return Path(os.environ["ZSL_DATA"])


@pytest.fixture(scope="session")
def synthetic_data():
    return create_synthetic_data()


@pytest.fixture(scope="session")
def table_directory(tmp_path_factory):
    """`synthetic_data` as `samples.csv` and `classes.csv`, with its `run` and `model.zsl`."""
    return build_fixture("table", tmp_path_factory)


@pytest.fixture(scope="session")
def monitor_directory(tmp_path_factory):
    """A plant's `faults.csv` and `normal.csv`, which have gaps, and `model.zsl` with a window."""
    return build_fixture("monitor", tmp_path_factory)


@pytest.fixture
def predictor(table_directory):
    return Predictor(table_directory / "model.zsl")


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """`train`, `test`, `classes.csv`, `run`, `model.zsl`, the int8 `fast.zsl` and `cascade.zsl`."""
    return build_fixture("photos", tmp_path_factory) / "photos"


@pytest.fixture(scope="session")
def encoder_name(photo_directory):
    """The tiny vision transformer that `photo_directory` was trained with."""
    return f"local-dir:{photo_directory.parent / 'tiny-vit'}"


@pytest.fixture(scope="session")
def cascade_path(photo_directory):
    """A cascade bundle that runs its fine stage on 30% of images."""
    return photo_directory / "cascade.zsl"
