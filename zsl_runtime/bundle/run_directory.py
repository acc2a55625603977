"""The lock on a run directory. It needs no torch, so that a command can take it at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zsl_runtime.errors import InputError
from zsl_runtime.utils.files import PathLike, is_foreign_json, lock_output

RUN_RECORD_NAME = "run.json"
_RUN_RECORD_KEYS = ("format", "manifest", "settings", "seed", "tensors")


@contextmanager
def lock_run_directory(directory: PathLike | None) -> Iterator[None]:
    """Lock `directory` as `lock_output` does, and check that a run may be written to it.

    Raises:
        InputError: `directory` is a file, is locked, or has a `run.json` that zsl did not write.
    """
    if directory is None:
        yield
        return
    if Path(directory).is_file():
        raise InputError(f"{directory} is a file. A run is written to a directory.")
    record_path = Path(directory, RUN_RECORD_NAME)
    with lock_output(record_path, display_name=directory):
        if is_foreign_json(record_path, _RUN_RECORD_KEYS):
            raise InputError(
                f"{record_path} is not the record of a zsl run, and would be overwritten. "
                "Move it, or choose another directory."
            )
        yield
