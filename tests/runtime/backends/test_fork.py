"""A child process that is forked after a predictor was used."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform cannot fork")

PRELUDE = """
import os, signal, sys, threading
import numpy as np
from zsl_runtime import Predictor
from zsl_runtime.utils.concurrency import ForkSafeLock
from zsl_runtime.utils.files import OutputLockedError, lock_output, write_atomically

def run_in_child(function):
    child_pid = os.fork()
    if child_pid == 0:
        signal.alarm(30)
        function()
        sys.exit(0)
    assert os.waitpid(child_pid, 0)[1] == 0
"""


def run_code(code, *arguments):
    subprocess.run([sys.executable, "-c", PRELUDE + code, *arguments], check=True, timeout=120)


@pytest.mark.parametrize("threads", ["1", "2"])
def test_forked_child_predicts_and_exits(cascade_path, threads):
    code = """
predictor = Predictor(sys.argv[1], "cpu", threads=int(sys.argv[2]))
image = np.zeros((64, 64, 3), np.uint8)
expected = predictor.predict(image).confidence

def check_prediction():
    assert predictor.predict(image).confidence == expected
    assert len(predictor.predict_batch([image] * 9)) == 9

def predict_until_stopped():
    while not stopped.is_set():
        check_prediction()

run_in_child(lambda: None)
run_in_child(check_prediction)
stopped = threading.Event()
thread = threading.Thread(target=predict_until_stopped, daemon=True)
thread.start()
for _ in range(3):
    run_in_child(check_prediction)
stopped.set()
thread.join()
"""
    run_code(code, cascade_path, threads)


def test_forked_child_acquires_lock_that_another_thread_held():
    code = """
lock = ForkSafeLock()
thread = threading.Thread(target=lock.__enter__)
thread.start()
thread.join()
run_in_child(lock.__enter__)
"""
    run_code(code)


def test_forked_child_neither_shares_nor_releases_output_lock(tmp_path):
    code = """
def check_refusal():
    try:
        write_atomically(sys.argv[1], b"child")
    except OutputLockedError:
        return
    raise AssertionError("the child was not refused")

with lock_output(sys.argv[1]):
    run_in_child(check_refusal)
    run_in_child(check_refusal)
"""
    run_code(code, tmp_path / "out")
