import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.locks import lock_in_subprocess
from zsl_runtime import InputError
from zsl_runtime.utils.files import (
    OutputLockedError,
    atomic_output,
    get_cache_directory,
    lock_output,
    write_atomically,
)


def test_cache_directory_prefers_zsl_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "custom"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    directory = get_cache_directory("features")
    assert directory == tmp_path / "custom" / "features"
    assert directory.is_dir()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is a Linux convention")
def test_cache_directory_defaults_to_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.delenv("ZSL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    directory = get_cache_directory("features")
    assert directory == tmp_path / "zsl" / "features"
    assert directory.is_dir()


def test_cache_directory_is_temporary_if_cache_is_unusable(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ZSL_CACHE", str(tmp_path / "file"))
    (get_cache_directory("features") / "entry").write_bytes(b"content")
    assert (get_cache_directory("features") / "entry").read_bytes() == b"content"
    assert caplog.text.count("ZSL_CACHE") == 1


@pytest.mark.parametrize("name", ["data/out", "file-link", "directory-link/out"])
def test_lock_output_refuses_second_process_until_first_is_killed(tmp_path, name):
    path = tmp_path / "data" / "out"
    (tmp_path / "file-link").symlink_to(path)
    (tmp_path / "directory-link").symlink_to(path.parent)
    with lock_in_subprocess(path):
        for _ in range(2):  # a refusal must leave the lock in effect
            with pytest.raises(OutputLockedError, match="Another job is writing"):
                write_atomically(tmp_path / name, b"refused")
    write_atomically(tmp_path / name, b"content")
    assert path.read_bytes() == b"content"
    assert os.listdir(path.parent) == ["out"]


def test_lock_output_is_reentrant_and_serializes_threads(tmp_path):
    path = tmp_path / "counter"
    path.write_text("0")

    def increment_counter(_):
        with lock_output(path):
            write_atomically(path, b"%d" % (int(path.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(40)))
    assert path.read_text() == "40"
    assert os.listdir(tmp_path) == ["counter"]


def test_lock_output_removes_only_new_empty_directories(tmp_path):
    (tmp_path / "existing").mkdir()
    with lock_output(tmp_path / "existing" / "a" / "b" / "out"):
        pass
    assert list(tmp_path.rglob("*")) == [tmp_path / "existing"]


def test_lock_output_refuses_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", b"")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o444], ids=oct)
def test_atomic_output_keeps_permissions(tmp_path, mode):
    path = tmp_path / "out"
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with atomic_output(path) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
        write_atomically(temporary_path, b"content")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.stat().st_mtime > 0


def test_atomic_output_applies_umask_to_new_file(tmp_path):
    (tmp_path / "expected").touch()
    write_atomically(tmp_path / "actual", b"")
    assert (tmp_path / "actual").stat().st_mode == (tmp_path / "expected").stat().st_mode


def test_atomic_output_removes_only_files_of_killed_saves(tmp_path):
    code = """
import os, sys
from zsl_runtime.utils.files import atomic_output
with atomic_output(sys.argv[1]) as temporary_path, atomic_output(temporary_path):
    os._exit(0)
"""
    path = tmp_path / "out [1].zsl"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert len(list(tmp_path.glob(".*.tmp"))) == 2
    foreign_names = {f".{path.name}.notes.tmp", f".{path.name}.lock", ".other.0123abcd.tmp"}
    for name in foreign_names:
        (tmp_path / name).touch()
    write_atomically(path, b"content")
    assert set(os.listdir(tmp_path)) == {path.name, *foreign_names}
