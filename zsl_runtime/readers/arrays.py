"""Feature arrays: in memory, in `.npz` files and in the MATLAB files of xlsa17."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zsl_runtime.errors import InputError, import_optional
from zsl_runtime.readers.cells import MAX_VALUE
from zsl_runtime.utils.names import coerce_name, format_names

ARRAY_SUFFIXES = (".npz", ".mat")
MAX_ARRAY_BYTES = 32 << 30

_Array = np.ndarray | list[str] | None  # None for an unsupported cell array
_Arrays = dict[str, _Array]


def coerce_features(values: ArrayLike, location: str) -> np.ndarray:
    """Return `values` as a float32 matrix, (samples, features).

    The result may contain NaN: see `find_invalid_rows`. `location` prefixes error messages.
    """
    try:
        with np.errstate(over="ignore"):
            features = np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{location}: features must be numbers ({error}).") from error
    if features.ndim != 2 or not features.shape[1]:
        raise InputError(
            f"{location}: features must have the shape (samples, features), not {features.shape}."
        )
    return features


def find_invalid_rows(features: np.ndarray) -> dict[int, str]:
    """Map the index of each row with NaN or a magnitude above `MAX_VALUE` to a message."""
    if not features.size or (features.min() >= -MAX_VALUE and features.max() <= MAX_VALUE):
        return {}
    invalid_mask = ~(np.abs(features) <= MAX_VALUE)
    messages = {}
    for row in np.flatnonzero(invalid_mask.any(axis=1)).tolist():
        column = invalid_mask[row].argmax()
        messages[row] = f"value {column + 1} is {features[row, column]}"
    return messages


def coerce_names(values: object) -> list[str]:
    """Flatten a sequence, array or pandas series of labels to strings, with `coerce_name`."""
    return list(map(coerce_name, np.asarray(values, object).ravel().tolist()))


class ArrayFile(dict[str, Any]):
    """The arrays of an `.npz` or `.mat` file. A missing key raises an InputError with the path.

    A value is an array or, for a MATLAB cell array of strings, a list. A cell array of scalars is
    an array. Any other cell array raises an InputError, but only if it is accessed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            super().__init__(_read_mat(path) if path.suffix.lower() == ".mat" else _read_npz(path))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path}: its arrays cannot be read ({error}).") from error

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if value is None:
            raise InputError(
                f"{self.path}: the cell array {key!r} must hold only strings or only scalars. "
                "Convert it to a matrix with cell2mat."
            )
        return value

    def __missing__(self, key: str) -> Any:
        available_keys = format_names(self, max_count=10)
        raise InputError(f"{self.path}: there is no array {key!r}, only {available_keys}.")

    def get_indices(self, key: str, count: int) -> np.ndarray:
        """Convert MATLAB's 1-based indices under `key` to int64 indices in range(count)."""
        if isinstance(self[key], list):
            raise InputError(f"{self.path}: {key!r} must hold indices, not strings.")
        # Cast first: in an unsigned type, 0 - 1 would wrap around.
        indices = self[key].ravel().astype(np.int64) - 1
        if indices.size and not (indices.min() >= 0 and indices.max() < count):
            raise InputError(
                f"{self.path}: the indices in {key!r} must be between 1 and {count}. "
                "Do the features file and the splits file belong together?"
            )
        return indices


def _read_npz(path: Path) -> _Arrays:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
            raise ValueError(
                f"the uncompressed size exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB"
            )
    with np.load(path, allow_pickle=False) as arrays:
        try:
            return dict(arrays)
        except ValueError as error:
            raise ValueError(f"{error}; save names as np.array(names, dtype=str)") from error


def _read_mat(path: Path) -> _Arrays:
    """Read numeric arrays in MATLAB's shapes, and cell arrays of strings as lists."""
    h5py = import_optional("h5py", "train", "Reading a .mat file")
    if not h5py.is_hdf5(path):  # only version 7.3 is HDF5
        return _read_legacy_mat(path)
    with h5py.File(path) as file:
        return {
            key: _read_hdf5_cell_array(value) if value.dtype == object else value[()].T
            for key, value in file.items()
            if isinstance(value, h5py.Dataset)
        }


def _read_hdf5_cell_array(dataset: Any) -> _Array:
    import h5py

    if h5py.check_ref_dtype(dataset.dtype) is None:
        return None
    file = dataset.file
    cells = [_read_hdf5_cell(file[reference]) for reference in dataset[()].ravel()]
    array = _combine_cells(cells, dataset.shape)
    return array.T if isinstance(array, np.ndarray) else array


def _read_hdf5_cell(node: Any) -> str | np.ndarray:
    """Return a cell's string or array. A struct, which is an HDF5 group, gives an empty array."""
    if not hasattr(node, "dtype"):
        return np.empty(0)
    default_class = "char" if node.dtype == np.uint16 else ""
    is_text = node.attrs.get("MATLAB_class", default_class) in ("char", b"char")
    # The dataset of an empty array holds its dimensions.
    values = np.empty(0) if node.attrs.get("MATLAB_empty") else np.ravel(node[()])
    return values.astype("<u2").tobytes().decode("utf-16-le") if is_text else values


def _read_legacy_cell_array(array: np.ndarray) -> _Array:
    cells = [
        "".join(cell) if cell.dtype.kind == "U" else cell for cell in map(np.ravel, array.flat)
    ]
    return _combine_cells(cells, array.shape)


def _combine_cells(cells: Sequence[str | np.ndarray], shape: tuple[int, ...]) -> _Array:
    """Return strings as a list, and scalars as an array of `shape`. Otherwise, return None."""
    strings = [cell for cell in cells if isinstance(cell, str)]
    if len(strings) == len(cells):
        return strings
    scalars = [
        cell
        for cell in cells
        if not isinstance(cell, str) and cell.size == 1 and cell.dtype.kind in "biuf"
    ]
    return np.concatenate(scalars).reshape(shape) if len(scalars) == len(cells) else None


def _read_legacy_mat(path: Path) -> _Arrays:
    scipy_io = import_optional("scipy.io", "train", "Reading a .mat file")
    try:
        variables = scipy_io.loadmat(path)
    except (scipy_io.matlab.MatReadError, IndexError, TypeError) as error:
        raise ValueError(str(error)) from error
    return {
        key: _read_legacy_cell_array(value) if value.dtype == object else value
        for key, value in variables.items()
        if not key.startswith("__")
    }
