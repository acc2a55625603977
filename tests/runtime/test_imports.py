"""The runtime's tests import no torch."""

import subprocess
import sys

from tests.support.commands import ROOT

COLLECT_WITHOUT_TORCH = """
import sys
import pytest

class TorchBlocker:
    def find_spec(self, name, path=None, target=None):
        if name == "torch":
            raise ModuleNotFoundError("torch is blocked", name=name)

sys.meta_path.insert(0, TorchBlocker())
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "tests/runtime"]))
"""


def test_runtime_tests_are_collected_without_torch():
    command = [sys.executable, "-c", COLLECT_WITHOUT_TORCH]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr
