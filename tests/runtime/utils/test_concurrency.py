"""The default thread count follows the cgroup CPU quota and the CPU affinity."""

import os

import numpy as np
import pytest

from zsl_runtime.utils.concurrency import count_usable_cores, read_cpu_quota


def create_v1_files(directory, quota):
    return {
        f"cpu/{directory}/cpu.cfs_quota_us": quota,
        f"cpu/{directory}/cpu.cfs_period_us": "1000",
    }


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 1000"}, np.inf),
        ("0::/", {"cpu.max": "1500 1000"}, 1.5),
        ("0::/a.slice/b:c.service", {"a.slice/b:c.service/cpu.max": "500 1000"}, 0.5),
        ("0::/a/b", {"a/cpu.max": "2000 1000", "a/b/cpu.max": "3000 1000"}, 2),
        ("0::/a/b", {"a/cpu.max": "3000 1000", "a/b/cpu.max": "2000 1000"}, 2),
        ("0::/a", {"a/cpu.max": "", "sibling/cpu.max": "1000 1000"}, np.inf),
        (
            "2:cpu,cpuacct:/a/b\n0::/",
            create_v1_files("a", "2000") | create_v1_files("a/b", "-1"),
            2,
        ),
        ("3:cpuset:/a\n2:cpu:/b", create_v1_files("a", "1000") | create_v1_files("b", "3000"), 3),
        ("2:cpu,cpuacct:/docker/id", create_v1_files(".", "1500"), 1.5),
        (None, {}, np.inf),
    ],
)
def test_read_cpu_quota_returns_minimum_over_ancestors(tmp_path, membership, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    if membership:
        (tmp_path / "membership").write_text(membership + "\n")
    assert read_cpu_quota(tmp_path, tmp_path / "membership") == expected


def test_count_usable_cores_respects_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3}, raising=False)
    assert count_usable_cores() == 1
