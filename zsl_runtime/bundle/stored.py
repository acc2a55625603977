"""The base class of stored JSON objects."""

from msgspec import Struct


class StoredStruct(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A JSON object in a bundle or a run. `field(name=...)` gives a key that is not the name.

    Unknown keys are an error, as skipping one could skip a preprocessing step. A new key therefore
    needs a new format version, by which older releases refuse the file.
    """
