"""Output locks, atomic file writes and the cache directory."""

import logging
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import platformdirs

from zsl_runtime.errors import InputError
from zsl_runtime.utils.concurrency import ForkSafeLock, register_fork_handler

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

LOCK_SUFFIX = ".zsl-lock"
_OWNER_ONLY_MODE = 0o600
_DEFAULT_MODE = 0o666  # before the umask
_LOCK_FILE_MODE = 0o666  # the file is empty, and any account must be able to reuse a killed job's


class OutputLockedError(InputError):
    """Another process is writing the output."""


@dataclass
class _LockState:
    """This process's state of one output: a lock among its threads, and whether it has the file."""

    thread_lock: "threading.RLock" = field(default_factory=threading.RLock)
    has_file_lock: bool = False


_lock_states: WeakValueDictionary[Path, _LockState] = WeakValueDictionary()
_lock_states_guard = ForkSafeLock()
register_fork_handler(_lock_states.clear)


@contextmanager
def lock_output(path: PathLike | None, *, display_name: PathLike | None = None) -> Iterator[None]:
    """Exclude other writers of the file `path`, and remove the temporary files of killed ones.

    The lock is re-entrant, and another thread of this process waits for it. The operating system
    releases it if the process is killed.

    Args:
        path: The output, which need not exist. None, for no output file, locks nothing.
        display_name: Names the output in messages; by default, `path`.

    Raises:
        OutputLockedError: Another process holds the lock.
        InputError: `path` is not a regular file, or its directory is not writable.
    """
    if path is None:
        yield
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"{path} exists and is not a regular file. Choose another name.")
    with _lock_states_guard:
        state = _lock_states.setdefault(target, _LockState())
    with state.thread_lock:
        if state.has_file_lock:
            yield
            return
        with _create_directory(target.parent), _hold_file_lock(target, display_name or path):
            remove_temporary_files(target.parent, re.escape(target.name))
            state.has_file_lock = True
            try:
                yield
            finally:
                state.has_file_lock = False


@contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents. On exit, remove those that are new and still empty."""
    created = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()


@contextmanager
def _hold_file_lock(target: Path, display_name: PathLike) -> Iterator[None]:
    import filelock

    lock_path = target.with_name(f".{target.name}{LOCK_SUFFIX}")
    lock = filelock.FileLock(lock_path, mode=_LOCK_FILE_MODE, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OutputLockedError(
            f"Another job is writing {display_name}. Wait until it ends, or choose another output."
        ) from None
    except OSError as error:
        raise InputError(
            f"{display_name} cannot be written: {error.strerror} ({lock_path})."
        ) from error
    owner_pid = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner_pid:  # a forked child must not unlock its parent's output
            # Unlinking before the release is safe, as filelock rejects a lock on an unlinked file.
            with suppress(OSError):
                lock_path.unlink()
            lock.release()


def remove_temporary_files(directory: Path, name_pattern: str) -> None:
    """Delete what killed saves left of the outputs whose names match the regex `name_pattern`.

    The caller must hold a lock that excludes every writer of those outputs.
    """
    suffix = r"\.[0-9a-f]{8}\.tmp"
    # The files of a save whose own target was a temporary file.
    nested = rf"\.\.{name_pattern}{suffix}({suffix}|{re.escape(LOCK_SUFFIX)})"
    pattern = re.compile(rf"\.{name_pattern}{suffix}|{nested}")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(directory)):
            with suppress(OSError):
                (directory / name).unlink()


def is_foreign_json(path: Path, required_keys: Iterable[str]) -> bool:
    """Return whether `path` exists, and is anything but a JSON object with `required_keys`."""
    if not path.is_file():
        return os.path.lexists(path)
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return True
    return not content.keys() >= set(required_keys)


def create_staging_file(path: Path, permission_source: Path) -> None:
    """Create the empty file `path`. It is private if it will get another file's permissions."""
    path.touch(_OWNER_ONLY_MODE if permission_source.exists() else _DEFAULT_MODE, exist_ok=False)


def commit_staging_file(path: Path, target: Path, permission_source: Path) -> None:
    """Flush `path`, give it the permissions of `permission_source`, and rename it to `target`."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    # The source may not exist, and some file systems have no permissions.
    with suppress(OSError):
        _copy_permissions(permission_source, path)
    path.replace(target)


@contextmanager
def stage_file(path: Path, target: Path, permission_source: Path) -> Iterator[Path]:
    """Create and yield `path`. It replaces `target` if the block succeeds, or else is deleted."""
    try:
        create_staging_file(path, permission_source)
        yield path
        commit_staging_file(path, target, permission_source)
    finally:
        path.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and ACL of `source` and, as far as this account may, its owner and group."""
    source_status = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(destination, -1, source_status.st_gid)
            os.chown(destination, source_status.st_uid, -1)
    shutil.copystat(source, destination)
    os.utime(destination)  # copystat also copies the modification time
    if destination.stat().st_gid != source_status.st_gid:
        # The members of the new group had only the permissions of others.
        mode = source_status.st_mode
        destination.chmod(mode & 0o707 | (mode & 0o007) << 3)


@contextmanager
def atomic_output(path: PathLike, *, permission_source: Path | None = None) -> Iterator[Path]:
    """Lock `path`, and yield an empty file that replaces it if the block raises no exception.

    A crash or a full disk therefore never leaves a partial file at `path`.

    Args:
        path: The file to write. A symbolic link is followed.
        permission_source: The file whose permissions apply, if it exists; by default, `path`.
    """
    with lock_output(path):
        target = Path(path).resolve()
        permission_source = permission_source or target
        temporary_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        with stage_file(temporary_path, target, permission_source):
            yield temporary_path


def write_atomically(
    path: PathLike, content: bytes, *, permission_source: Path | None = None
) -> None:
    """Write `content` to `path` through `atomic_output`."""
    with atomic_output(path, permission_source=permission_source) as temporary_path:
        temporary_path.write_bytes(content)


def get_cache_path(name: str) -> Path:
    """Return the path `name` in the cache, which is safe to delete. Nothing is created.

    The cache is `ZSL_CACHE` if that is set, and otherwise `zsl` in the user's cache directory.
    """
    root = os.environ.get("ZSL_CACHE") or platformdirs.user_cache_path("zsl", appauthor=False)
    return Path(root, name)


def get_cache_directory(name: str) -> Path:
    """Create and return the cache's subdirectory `name` or, if unwritable, a temporary one."""
    directory = get_cache_path(name)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        warn_about_cache(directory, error.strerror)
        directory = Path(_get_temporary_cache().name, name)
        directory.mkdir(parents=True, exist_ok=True)
    return directory


@cache
def _get_temporary_cache() -> "tempfile.TemporaryDirectory[str]":
    """Return a private directory that is deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="zsl-cache-", ignore_cleanup_errors=True)


@cache
def warn_about_cache(path: Path, cause: str) -> None:
    """Log, once for each `path` and `cause`, that the job continues without that cache entry."""
    log.warning(
        "The cache %s cannot be used (%s), so this job's work is not cached. "
        "Delete it, or set ZSL_CACHE to a writable directory.",
        path,
        cause,
    )
