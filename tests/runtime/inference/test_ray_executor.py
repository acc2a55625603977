"""`--engine ray` on a local cluster: recovery from lost workers, and network isolation."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import ZSL_COMMAND, read_checkpoint_record_count, run_zsl
from zsl_runtime import ZslError
from zsl_runtime.inference.ray_executor import WorkerPlan, plan_workers

pytest.importorskip("ray")
pytestmark = [
    pytest.mark.xdist_group("ray"),
    pytest.mark.skipif(not Path("/proc").exists(), reason="needs /proc"),
]


def test_plan_workers_gives_each_gpu_its_share_of_cores():
    resources = {"CPU": 12.0, "GPU": 2.0}
    assert plan_workers(resources, "cuda", None, None, 16) == WorkerPlan(2, 6, 1, 128)
    assert plan_workers(resources, "cpu", None, None, None) == WorkerPlan(12, 1, 0, 32)
    assert plan_workers(resources, "openvino", 2, 4, 50) == WorkerPlan(2, 4, 0, 200)
    with pytest.raises(ZslError, match="for 1 workers on device 'cuda', not 2"):
        plan_workers(resources, "cuda", 2, 8, None)


def find_worker_pids(pid):
    """Return the prediction actors among process `pid` and its descendants."""
    worker_pids = []
    try:
        for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child_pid in children_file.read_text().split():
                worker_pids += find_worker_pids(int(child_pid))
        if b"_Worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
            worker_pids.append(pid)
    except OSError:  # the process has exited
        pass
    return worker_pids


def test_job_writes_same_records_after_worker_is_killed(photo_directory, tmp_path):
    inputs = [*["test"] * 30, "absent.jpg"]
    arguments = ["predict", photo_directory / "fast.zsl", *inputs, "--top-k", "2"]
    arguments += ["--only", "colour 001,colour 002,colour 200", "--min-confidence", "0.5"]
    command = [*ZSL_COMMAND, *arguments, "--engine", "ray", "--out", tmp_path / "out.csv"]
    checkpoint_path = tmp_path / "out.csv.partial.json"
    with subprocess.Popen(command, cwd=photo_directory) as job:
        while not (
            read_checkpoint_record_count(checkpoint_path)
            and (worker_pids := find_worker_pids(job.pid))
        ):
            assert job.poll() is None
            time.sleep(0.02)
        os.kill(worker_pids[0], signal.SIGKILL)
    assert job.returncode == 1
    expected = run_zsl(*arguments, status=1, cwd=photo_directory).stdout
    assert (tmp_path / "out.csv").read_text() == expected


def test_job_fails_if_task_always_crashes_worker(table_directory):
    code = """
import os, sys, warnings
from zsl_runtime.bundle.archive import Bundle
from zsl_runtime.inference.ray_executor import stream_predictions

class CrashingTask:
    def __reduce__(self):
        return os._exit, (1,)

# Ray warns of the `map_batches` arguments that 2.64 removes.
warnings.filterwarnings("error", message=".*ray_remote_args")
list(stream_predictions(Bundle.load(sys.argv[1]), [CrashingTask()], None, "cpu", None, 1, 1))
"""
    command = [sys.executable, "-c", code, table_directory / "model.zsl"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert re.search("ZslError: .*task 0 lost its worker 6 times", process.stderr), process.stderr


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_local_job_uses_only_loopback(table_directory, tmp_path):
    # In a separate network namespace, an outbound connection is traced but reaches no host.
    script = 'ip link set lo up && exec "$@"'
    unshare = ["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot create a network namespace")
    arguments = ["predict", table_directory / "model.zsl", table_directory / "samples.csv"]
    trace_path = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", trace_path]
    command = [*unshare, *strace, *ZSL_COMMAND, *arguments, "--engine", "ray"]
    assert subprocess.check_output(command, text=True) == run_zsl(*arguments).stdout
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace_path.read_text())
    assert addresses
    assert set(addresses) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
