import pytest

from tests.support.serving import run_server
from tests.support.synthetic import list_photos
from zsl_runtime import Predictor


@pytest.fixture(scope="package")
def image_client(cascade_path):
    with run_server(cascade_path) as client:
        yield client


@pytest.fixture(scope="package")
def image_predictor(cascade_path):
    return Predictor(cascade_path, "cpu")


@pytest.fixture(scope="package")
def photos(photo_directory):
    """The contents of photos of different classes."""
    return [path.read_bytes() for path in list_photos(photo_directory / "test")[::16]]


@pytest.fixture(scope="package")
def table_client(table_directory):
    with run_server(table_directory / "model.zsl") as client:
        yield client


@pytest.fixture(scope="package")
def rows(synthetic_data):
    return synthetic_data.test[0][::24].tolist()


@pytest.fixture(scope="package")
def monitor_client(monitor_directory):
    with run_server(monitor_directory / "model.zsl") as client:
        yield client


@pytest.fixture(scope="package")
def monitor_predictor(monitor_directory):
    return Predictor(monitor_directory / "model.zsl")
