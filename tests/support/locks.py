"""Another process that is writing an output."""

import subprocess
import sys
from contextlib import contextmanager

LOCK_CODE = """
import sys
from zsl_runtime.utils.files import lock_output
with lock_output(sys.argv[1]):
    print("locked", flush=True)
    sys.stdin.read()
"""


@contextmanager
def lock_in_subprocess(path):
    """Hold the lock of `path` in a subprocess, which is killed when the block exits."""
    command = [sys.executable, "-c", LOCK_CODE, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"locked"
            yield
        finally:
            process.kill()
