"""The import of onnxruntime."""

import subprocess
import sys


def test_import_onnxruntime_disables_telemetry_through_api(table_directory):
    """Windows builds ignore the environment variable."""
    code = """
import sys
from unittest import mock
from zsl_runtime import Predictor
with mock.patch("onnxruntime.disable_telemetry_events") as disable_telemetry:
    predictor = Predictor(sys.argv[1], "cpu")
    predictor.predict([0.0] * predictor.bundle.manifest.input.feature_dim)
disable_telemetry.assert_called_once_with()
"""
    subprocess.run([sys.executable, "-c", code, table_directory / "model.zsl"], check=True)
