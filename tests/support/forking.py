"""Running a module in a new process, without the seconds that importing torch takes."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

# No zsl module is among these, so that each process still imports its own.
PRELOADED_MODULES = ["torch", "torch._dynamo", "timm", "onnxscript", "pandas", "sklearn.cluster"]


def _run_module(module_name, arguments, cwd, environment, output_paths):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    runpy.run_module(module_name, run_name="__main__", alter_sys=True)


def run_forked(module_name, arguments, cwd=None):
    """Do what `python -m module_name` does, and return the process with its output as text."""
    arguments = list(map(str, arguments))
    if "forkserver" not in multiprocessing.get_all_start_methods():
        command = [sys.executable, "-m", module_name, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = context.Process(
            target=_run_module,
            args=(module_name, arguments, cwd or Path.cwd(), dict(os.environ), output_paths),
        )
        process.start()
        process.join()
        outputs = [path.read_text() for path in output_paths]
    return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)
