"""Fault injection: kills, full disks, closed pipes and oversized input must corrupt no output."""

import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.commands import ZSL_COMMAND, read_checkpoint_record_count, run_zsl
from zsl_runtime import Predictor
from zsl_train import Run

resource = pytest.importorskip("resource")

KILL_COUNT = 25
MAX_FILE_OPERATIONS = 80
MAX_FILE_BYTES = 4096
MAX_MEMORY_BYTES = 700 << 20

# For each index on stdin, forks a child that runs the command and is killed just before the file
# operation with that index, and prints the child's wait status. A command spends most of its time
# computing, so a kill after a random delay would rarely interrupt a write.
FORK_SERVER_CODE = """
import io, os, signal, sys
import torch
import zsl_export.api
from zsl_cli.main import main
from zsl_train import Run

FILE_OPERATIONS = ("write", "fsync", "replace", "unlink")

def count_file_operations(frame, event, function):
    global remaining_count
    if event == "c_call" and function.__name__ in FILE_OPERATIONS:
        if not isinstance(function.__self__, (str, bytes, io.StringIO)):
            remaining_count -= 1
            if remaining_count < 0:
                os.kill(os.getpid(), signal.SIGKILL)

torch.set_num_threads(1)
if sys.argv[1] == "export":  # tracing takes seconds and writes nothing, so do it once
    run = Run.load(sys.argv[2])
    graphs = zsl_export.api.trace_head(run.head, run.parity_features, run.descriptions)
    zsl_export.api.trace_head = lambda *arguments: graphs
for line in sys.stdin:
    child_pid = os.fork()
    if child_pid == 0:
        remaining_count = int(line)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.setprofile(count_file_operations)
        try:
            main()
        except SystemExit as error:
            os._exit(error.code or 0)
        finally:
            os._exit(1)
    print(os.waitpid(child_pid, 0)[1], flush=True)
"""


class WritingCommand(NamedTuple):
    """A command that overwrites an existing output."""

    arguments: list
    write_previous_output: Callable[[], object]
    read_output: Callable[[], object]


@pytest.fixture(params=["train", "export", "add", "predict"])
def writing_command(request, table_directory, tmp_path):
    model_path = table_directory / "model.zsl"
    samples_path = table_directory / "samples.csv"
    classes_option = ["--classes", table_directory / "classes.csv"]
    if request.param == "train":
        method_options = ["--method", "ridge", "--set", "folds=1"]
        return WritingCommand(
            ["train", samples_path, *classes_option, *method_options, "--out", tmp_path],
            lambda: shutil.copytree(table_directory / "run", tmp_path, dirs_exist_ok=True),
            lambda: Run.load(tmp_path).manifest,
        )
    if request.param == "predict":
        records_path = tmp_path / "out.csv"
        return WritingCommand(
            ["predict", model_path, *[samples_path] * 4, "--out", records_path],
            lambda: records_path.write_text("previous"),
            records_path.read_text,
        )
    bundle_path = tmp_path / "out.zsl"
    arguments = {
        "export": ["export", table_directory / "run"],
        "add": ["classes", "add", bundle_path, *classes_option],
    }[request.param]
    return WritingCommand(
        [*arguments, "--out", bundle_path],
        lambda: shutil.copy(model_path, bundle_path),
        lambda: Predictor(bundle_path).info(),
    )


@pytest.fixture(scope="module")
def large_input_path(synthetic_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.npz"
    np.savez(path, features=np.resize(synthetic_data.test[0], (500_000, 20)))
    return path


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


def restore_sigint_handler():
    """Undo the SIG_IGN that a process inherits when the tests run as a background job."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def kill_after_next_checkpoint(arguments, checkpoint_path):
    previous_count = read_checkpoint_record_count(checkpoint_path)
    with subprocess.Popen([*ZSL_COMMAND, *arguments]) as process:
        while read_checkpoint_record_count(checkpoint_path) == previous_count:
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.05)  # so that records are written after the checkpoint
        process.kill()


def predict_with_memory_limit(model_path, input_path, status=2):
    """Return the stdout and stderr of `zsl predict`."""
    arguments = ["predict", model_path, input_path, "--threads", 1]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = run_zsl(*arguments, status=status, preexec_fn=limit_memory, env=environment)
    return process.stdout + process.stderr


def create_empty_png(size):
    """Return a PNG that declares `size` × `size` pixels and contains none."""
    content = b"\x89PNG\r\n\x1a\n"
    header = struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0)
    for chunk_type, data in [(b"IHDR", header), (b"IDAT", b"")]:
        checksum = zlib.crc32(chunk_type + data)
        content += struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)
    return content


def write_oversized_zip(path, member_name):
    """Write an archive whose only member declares a size of 40 GiB."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, b"{}")
        archive.getinfo(member_name).file_size = 40 << 30
    return path


def test_killed_command_leaves_previous_or_complete_output(writing_command):
    arguments, write_previous_output, read_output = writing_command
    command = [sys.executable, "-W", "ignore", "-c", FORK_SERVER_CODE, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def run_until_operation(operation_index):
            write_previous_output()
            print(operation_index, file=server.stdin, flush=True)
            return int(server.stdout.readline())

        write_previous_output()
        previous_output = read_output()
        assert run_until_operation(sys.maxsize) == 0
        complete_output = read_output()

        kill_count = 0
        operation_count = MAX_FILE_OPERATIONS  # an upper bound, lowered by each run that finishes
        generator = random.Random(0)
        while kill_count < KILL_COUNT:
            operation_index = generator.randrange(operation_count)
            if run_until_operation(operation_index) == signal.SIGKILL:
                kill_count += 1
            else:
                operation_count = operation_index
            assert read_output() in (previous_output, complete_output)


def test_full_disk_leaves_previous_output(writing_command, tmp_path):
    writing_command.write_previous_output()
    previous_output = writing_command.read_output()
    process = run_zsl(*writing_command.arguments, status=2, preexec_fn=limit_file_size)
    assert "too large" in process.stderr
    assert writing_command.read_output() == previous_output
    assert not list(tmp_path.glob(".*.tmp"))


def test_predict_resumes_without_lost_or_duplicate_records(
    table_directory, large_input_path, tmp_path
):
    output_path = tmp_path / "out.csv"
    command = ["predict", table_directory / "model.zsl"]
    arguments = [large_input_path, "--out", output_path, "--resume"]
    for _ in range(2):
        kill_after_next_checkpoint([*command, *arguments], tmp_path / "out.csv.partial.json")
    assert not output_path.exists()

    assert "other options" in run_zsl(*command, *arguments, "--mode", "zsl", status=2).stderr
    extra_input_path = table_directory / "samples.csv"
    assert "inputs have changed" in run_zsl(*command, extra_input_path, *arguments, status=2).stderr
    original_content = large_input_path.read_bytes()
    np.savez(large_input_path, features=np.load(large_input_path)["features"][::-1])
    assert "inputs have changed" in run_zsl(*command, *arguments, status=2).stderr
    large_input_path.write_bytes(original_content)

    run_zsl(*command, *arguments)
    assert output_path.read_text() == run_zsl(*command, large_input_path).stdout
    assert os.listdir(tmp_path) == ["out.csv"]


@pytest.mark.parametrize(
    "interrupt",
    [
        pytest.param(lambda process: process.send_signal(signal.SIGINT), id="sigint"),
        pytest.param(lambda process: process.stdout.close(), id="closed-pipe"),
    ],
)
def test_interrupted_predict_exits_without_message(table_directory, large_input_path, interrupt):
    arguments = ["predict", table_directory / "model.zsl", large_input_path, "--device", "cpu"]
    with subprocess.Popen(
        [*ZSL_COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=restore_sigint_handler,
    ) as process:
        process.stdout.readline()
        interrupt(process)
        if not process.stdout.closed:
            process.stdout.read()
        assert process.stderr.read().strip() == b""
        assert process.wait() in (128 + signal.SIGINT, 128 + signal.SIGPIPE)


def test_predict_rejects_oversized_image_in_bounded_memory(photo_directory, tmp_path):
    image_path = tmp_path / "huge.png"
    image_path.write_bytes(create_empty_png(60_000))
    output = predict_with_memory_limit(photo_directory / "model.zsl", image_path, status=1)
    assert "pixels" in output
    assert "the limit" in output


def test_predict_rejects_oversized_line_in_bounded_memory(table_directory, tmp_path):
    table_path = tmp_path / "line.csv"
    table_path.write_bytes(b"1," * 10_000_000)
    assert "the limit of" in predict_with_memory_limit(table_directory / "model.zsl", table_path)


def test_predict_rejects_oversized_bundle_in_bounded_memory(tmp_path):
    bundle_path = write_oversized_zip(tmp_path / "huge.zsl", "manifest.json")
    assert "the limit of" in predict_with_memory_limit(bundle_path, bundle_path)


def test_predict_rejects_oversized_workbook_in_bounded_memory(table_directory, tmp_path):
    workbook_path = write_oversized_zip(tmp_path / "huge.xlsx", "sheet.xml")
    assert "the limit of" in predict_with_memory_limit(table_directory / "model.zsl", workbook_path)
