"""The usable cores, an order-preserving parallel map, chunked iteration and fork handling."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

T = TypeVar("T")
R = TypeVar("R")

_V2_QUOTA_FILES = ("cpu.max",)
_V1_QUOTA_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_MAX_PENDING_PER_THREAD = 3


def register_fork_handler(handler: Callable[[], object]) -> None:
    """Call `handler` in the child after every fork, on the platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=handler)


class ForkSafeLock:
    """A mutex that is unlocked in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _fork_safe_locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception_info: object) -> None:
        if self._lock.locked():  # it is not, in a child that was forked inside the block
            self._lock.release()

    def reset(self) -> None:
        """Replace the mutex with an unlocked one."""
        self._lock = threading.Lock()


def _reset_locks() -> None:
    for lock in _fork_safe_locks:
        lock.reset()


_fork_safe_locks: WeakSet[ForkSafeLock] = WeakSet()
register_fork_handler(_reset_locks)


def _read_quota(directory: Path, file_names: tuple[str, ...]) -> float:
    """Read one cgroup's CPU quota in cores, or infinity if it has none."""
    try:
        quota, period = " ".join((directory / name).read_text() for name in file_names).split()
        return int(quota) / int(period) if quota.isdigit() else math.inf
    except (OSError, ValueError):
        return math.inf


def read_cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership_file: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the smallest CPU quota, in cores, of this process's cgroup and its ancestors.

    Both cgroup v1 and v2 are read. Without a quota, the result is infinity.

    Args:
        root: The mount point of the cgroup file system.
        membership_file: Has a line `ID:CONTROLLERS:PATH` for each hierarchy. v2 has no controllers.
    """
    try:
        lines = os.fsdecode(membership_file.read_bytes()).splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        # A container may mount its own cgroup at `root`; then only the last ancestor exists.
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            if not controllers:
                quotas.append(_read_quota(root / ancestor, _V2_QUOTA_FILES))
            elif "cpu" in controllers.split(","):
                quotas.append(_read_quota(root / "cpu" / ancestor, _V1_QUOTA_FILES))
    return min(quotas)


def count_usable_cores() -> int:
    """Return the number of cores that this process's CPU affinity and cgroup quota allow."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cpu_count or 1, read_cpu_quota()))


def map_ordered(
    function: Callable[[T], R], items: Iterable[T], threads: int, *, max_pending: int | None = None
) -> Iterator[R]:
    """Apply `function` to `items` in a thread pool, and yield the results in input order.

    At most `max_pending` items are read ahead of the consumer; by default, 3 for each thread.
    """
    max_pending = max_pending or _MAX_PENDING_PER_THREAD * threads
    remaining = iter(items)
    pool = ThreadPoolExecutor(max_workers=threads, thread_name_prefix="zsl")
    pending: deque[Future[R]] = deque()
    try:
        while True:
            capacity = max_pending - len(pending)
            pending.extend(pool.submit(function, item) for item in islice(remaining, capacity))
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def iter_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lazily split `items` into lists of `size` items. The last list may be shorter."""
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
