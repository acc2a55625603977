"""The limit on an image's pixel count, which replaces Pillow's lower warning threshold."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import Image

from zsl_runtime.errors import InputError

MAX_PIXELS = 150_000_000
_is_suppressing = ContextVar("is_suppressing", default=False)


class _ContextualCategory(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return category is Image.DecompressionBombWarning and _is_suppressing.get()


class _SuppressedWarning(Warning, metaclass=_ContextualCategory):
    """A filter category that matches only inside `suppress_size_warning`."""


@contextmanager
def suppress_size_warning() -> Iterator[None]:
    """Ignore `DecompressionBombWarning` in this thread, but not in the rest of the host program.

    `warnings.catch_warnings` is not thread-safe, and `Image.MAX_IMAGE_PIXELS` is global.
    """
    if not warnings.filters or warnings.filters[0][2] is not _SuppressedWarning:
        warnings.simplefilter("ignore", _SuppressedWarning)
    token = _is_suppressing.set(True)
    try:
        yield
    finally:
        _is_suppressing.reset(token)


def check_size(image: Image.Image) -> None:
    """Raise InputError if `image` exceeds `MAX_PIXELS`."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"it has {image.width}×{image.height} pixels; the limit is {MAX_PIXELS:,}")
