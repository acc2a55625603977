"""The findings of `zsl doctor`, for stubbed installations."""

import struct
import subprocess

import pytest

from tests.support.commands import get_venv_python
from zsl_runtime.backends import cuda_driver, diagnostics, sessions
from zsl_runtime.backends.cuda_architectures import KernelTarget, read_kernel_targets


@pytest.fixture
def conflicting_wheels(monkeypatch):
    wheels = {"onnxruntime": "1", "onnxruntime-gpu": "1"}
    monkeypatch.setattr(sessions, "get_installed_wheels", lambda: wheels)
    sessions.import_onnxruntime.cache_clear()


@pytest.mark.usefixtures("conflicting_wheels")
def test_diagnose_environment_reports_conflicting_wheels():
    fixes = [finding.fix for finding in diagnostics.diagnose_environment()]
    assert any("pip uninstall -y onnxruntime onnxruntime-gpu" in fix for fix in fixes)


@pytest.mark.usefixtures("conflicting_wheels")  # so that the installed wheel has no influence
def test_diagnose_gpu_reports_outdated_driver_and_library(monkeypatch):
    monkeypatch.setattr(cuda_driver, "get_driver_cuda_major", lambda: 12)
    monkeypatch.setattr(
        cuda_driver, "load_library", lambda name, _: True if name == "libcublas.so.12" else None
    )
    driver, _, cublas, *_ = diagnostics.diagnose_gpu("1.27.0")
    assert "onnxruntime-gpu[cuda,cudnn]<1.27" in driver.fix
    assert cublas.state == "version 12 found, but 13 needed"


@pytest.mark.parametrize(
    ("architecture", "expected_fix"),
    [(61, "CUDA 12 build"), (75, ""), (87, ""), (90, ""), (100, "Build"), (121, "later release")],
)
def test_diagnose_architecture_compares_gpu_with_wheel(architecture, expected_fix):
    targets = [KernelTarget(75), KernelTarget(86)]
    targets += [KernelTarget(90, is_specific=True), KernelTarget(120, is_specific=True)]
    finding = diagnostics.diagnose_architecture(cuda_driver.Gpu("GPU", architecture), targets)
    assert bool(finding.fix) == bool(expected_fix)
    assert expected_fix in finding.fix


def test_read_kernel_targets_returns_most_general_fatbin(tmp_path):
    def create_fatbin(*entries):
        body = b"".join(
            struct.pack("<H2xIQ12xI8xQ16x8x", kind, 64, 8, architecture, flags)
            for kind, architecture, flags in entries
        )
        return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body

    path = tmp_path / "library.so"
    assert read_kernel_targets(path) == []
    content = create_fatbin((2, 80, 0)) + create_fatbin((2, 90, 1 << 20), (1, 75, 0))
    path.write_bytes(b"header" + content)
    ptx, cubin = read_kernel_targets(path)
    assert (ptx, cubin) == (KernelTarget(75, is_ptx=True), KernelTarget(90, is_specific=True))
    assert ptx.runs_on(120)
    path.write_bytes(content[:-40])
    assert read_kernel_targets(path) == []


def test_read_wheel_targets_reads_real_gpu_wheel():
    code = """
from zsl_runtime.backends.diagnostics import read_wheel_targets
targets = read_wheel_targets()
assert any(target.runs_on(89) for target in targets), targets
assert not any(target.runs_on(35) for target in targets), targets
"""
    subprocess.run([get_venv_python("gpu"), "-c", code], check=True)


def test_is_jetpack_6_reads_release_file(tmp_path):
    path = tmp_path / "nv_tegra_release"
    assert not diagnostics.is_jetpack_6(path)
    for release, expected in [(36, True), (38, False)]:
        path.write_text(f"# R{release} (release), REVISION: 4.3\n")
        assert diagnostics.is_jetpack_6(path) == expected
