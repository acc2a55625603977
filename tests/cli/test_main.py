import subprocess
import sys

import pytest

import zsl_runtime
from tests.support.commands import run_zsl

COMMANDS = [
    "demo",
    "train",
    "export",
    "predict",
    "evaluate",
    "adapt",
    "compare",
    "inspect",
    "cluster",
    "embed",
    "info",
    "doctor",
    "bench",
    "classes list",
    "classes add",
    "classes remove",
]


def run_zsl_without(module_name, *arguments):
    """Return the stdout of `zsl` in a process where importing `module_name` fails."""
    code = f"import sys; sys.modules[{module_name!r}] = None; import zsl_cli.__main__"
    return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_example_and_imports_no_torch(command):
    assert f"Example: zsl {command}" in run_zsl_without("torch", *command.split(), "--help")


def test_predict_imports_no_rich(table_directory):
    stdout = run_zsl_without(
        "rich", "predict", table_directory / "model.zsl", table_directory / "samples.csv"
    )
    assert stdout.startswith("input,status,")


def test_version_option_prints_version():
    assert run_zsl("--version").stdout == f"zsl {zsl_runtime.__version__}\n"


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("predict absent.zsl samples.csv", "absent.zsl: No such file"),
        ("predict run samples.csv", "not a bundle. Run `zsl export`"),
        ("predict model.zsl classes.csv", "there is no column 'sensor 0'"),
        ("predict model.zsl samples.csv --out samples.csv", "also an input"),
        ("predict model.zsl samples.csv --reject-rate 5", "from 0 to 0.5"),
        ("classes remove model.zsl clas_00 --out new.zsl", "Did you mean 'class 00'"),
        ("evaluate model.zsl absent", "no such file or"),
        ("export run --out model.onnx", "two steps"),
    ],
)
def test_main_prints_one_error_for_invalid_input(table_directory, command_line, expected_message):
    process = run_zsl(*command_line.split(), status=2, cwd=table_directory)
    assert expected_message in process.stderr
    assert process.stderr.count("Error") == 1
    assert not process.stdout
