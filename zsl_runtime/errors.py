"""The errors that a user can act on. The CLI prints them without a traceback."""

import importlib
from types import ModuleType


class ZslError(Exception):
    """Base class: the message names the cause and what to do about it."""


class InputError(ZslError, ValueError):
    """A sample, description or option cannot be used."""


class BundleError(ZslError):
    """A bundle or run directory is damaged, or from a later release."""


class DeviceError(ZslError):
    """A requested device cannot be used."""


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise a ZslError that names the extra to install.

    Args:
        module: The module's name.
        extra: The extra of this package that installs it.
        purpose: The feature that needs it, which begins the message.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ZslError(
            f"{purpose} needs {error.name}, which is not installed. "
            f"In a clone of zsl, run: pip install '.[{extra}]'"
        ) from error
