"""Hot reloading of the served bundle."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from zsl_runtime.serving.model import PredictorFactory, ServedModel

log = logging.getLogger(__name__)


class ModelReloader:
    """Holds the current `model`, and replaces it once a changed file has loaded and run.

    The file is polled, since change notifications miss network file systems and retargeted
    symbolic links.
    """

    def __init__(
        self, path: Path, create_predictor: PredictorFactory, *, low_latency: bool = False
    ) -> None:
        self._path = path
        self._load_model = partial(
            ServedModel.load, path, create_predictor, low_latency=low_latency
        )
        self._signature = self._read_signature()
        self.model = self._load_model(None)

    def _read_signature(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def reload_if_changed(self) -> bool | None:
        """Return whether a changed file has replaced `model`, or None if none was tried."""
        signature = self._read_signature()
        if signature == self._signature:
            return None
        try:
            model = self._load_model(self.model.spec)
        except Exception as error:  # whatever the cause, the previous model still works
            if signature != self._read_signature():
                return None  # the file is still being written
            self._signature = signature
            log.warning("The reload failed, so the previous model stays in use: %s", error)
            return False
        if signature != self._read_signature():
            return None  # `model.sha256` may be that of a later file
        self._signature = signature
        self.model = model
        log.info("Reloaded %s (SHA-256 %s).", self._path, model.sha256)
        return True

    async def watch_file(self, interval: float, on_reload: Callable[[bool], object]) -> None:
        """Check the file every `interval` seconds, and report whether each reload succeeded."""
        while True:
            await asyncio.sleep(interval)
            if (is_loaded := await asyncio.to_thread(self.reload_if_changed)) is not None:
                on_reload(is_loaded)
