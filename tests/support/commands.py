"""Running the `zsl` command and other interpreters."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.forking import run_forked

ROOT = Path(__file__).parents[2]
ZSL_COMMAND = [sys.executable, "-m", "zsl_cli"]
TORCH_COMMANDS = {"train", "export", "compare", "inspect", "cluster", "embed"}


def run_zsl(*arguments, status=0, **options):
    """Run `zsl`, and assert its exit status and that it printed no traceback."""
    arguments = list(map(str, arguments))
    needs_torch = TORCH_COMMANDS.intersection(arguments[:1]) or "--report" in arguments
    if needs_torch and options.keys() <= {"cwd"}:
        process = run_forked("zsl_cli", arguments, **options)
    else:
        command = [*ZSL_COMMAND, *arguments]
        process = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == status, process.stderr
    return process


def read_checkpoint_record_count(checkpoint_path):
    """Return the number of records that the checkpoint of `zsl predict` covers, or 0."""
    return json.loads(checkpoint_path.read_bytes())["records"] if checkpoint_path.exists() else 0


def get_venv_python(name):
    """Return the interpreter of a venv that `.ci/create-venvs` made, or skip the test."""
    if not os.environ.get("ZSL_VENVS"):
        pytest.skip("ZSL_VENVS does not name the output directory of .ci/create-venvs")
    return Path(os.environ["ZSL_VENVS"]).absolute() / name / "bin" / "python"
