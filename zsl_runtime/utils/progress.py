"""Progress bars on stderr, shown if the `zsl.progress` logger is enabled for INFO."""

import logging
import sys
import threading
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("zsl.progress")
T = TypeVar("T")


@cache
def _get_bar_type() -> "type[tqdm]":
    from tqdm import tqdm

    class ProgressBar(tqdm):
        _lock = threading.RLock()  # tqdm's default lock starts a multiprocessing resource tracker

    return ProgressBar


def track_progress(items: Iterable[T] | None, label: str, total: int | None = None) -> "tqdm[T]":
    """Return a tqdm bar that iterates over `items`. With None, the caller calls its `update`."""
    is_terminal = sys.stderr.isatty()
    return _get_bar_type()(
        items,
        desc=label,
        total=total,
        leave=False,
        disable=not log.isEnabledFor(logging.INFO),
        delay=0.5 if is_terminal else 10,
        mininterval=0.1 if is_terminal else 30,  # each update adds a line to a log file
        maxinterval=60,
    )
