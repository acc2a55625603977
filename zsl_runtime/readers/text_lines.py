"""Reading of a text file as lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from zsl_runtime.errors import InputError

MAX_LINE_CHARACTERS = 16 << 20
# Stands for a NUL within a line, which the csv module of Python 3.10 rejects.
NUL_MARKER = "\ufffe"

# A file is decoded in blocks, so an exception would not tell the line. This surrogate does.
_INVALID_CHARACTER = "\udcff"
_ERROR_HANDLER = "zsl.mark_invalid"


def _mark_invalid_bytes(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return _INVALID_CHARACTER, error.end


codecs.register_error(_ERROR_HANDLER, _mark_invalid_bytes)


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield a file's lines with their terminators, without a byte-order mark or NUL padding."""
    number = 1
    try:
        with path.open(encoding=encoding, errors=_ERROR_HANDLER, newline="") as file:
            line = file.readline(MAX_LINE_CHARACTERS)
            if "\0" in line.rstrip("\0"):  # as in UTF-16 that is decoded as single bytes
                raise UnicodeError
            line = line.removeprefix("\ufeff")
            while line:
                if "\0" in line:
                    line = line.strip("\0").replace("\0", NUL_MARKER)
                if len(line) >= MAX_LINE_CHARACTERS - 1:
                    raise InputError(
                        f"{path}: line {number} exceeds the limit of 16 million characters."
                    )
                if _INVALID_CHARACTER in line:
                    raise UnicodeError
                yield line
                number += 1
                line = file.readline(MAX_LINE_CHARACTERS)
    except UnicodeError:
        raise InputError(
            f"{path}, line {number}: this is not {encoding.upper()} text. Name its codec with "
            "--encoding, such as cp1252 or utf-16, or save it as UTF-8 ('CSV UTF-8' in Excel)."
        ) from None
    except LookupError:
        raise InputError(
            f"--encoding must be a text codec such as utf-8, cp1252 or utf-16, not {encoding!r}."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
