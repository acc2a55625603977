"""The tensors of the Open Inference Protocol, as JSON data and in its binary extension."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from starlette.exceptions import HTTPException

from zsl_runtime.errors import InputError
from zsl_runtime.serving.config import MAX_IMAGES_PER_REQUEST

_LENGTH_PREFIX = struct.Struct("<I")
_NUMERIC_TYPES = {
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class InputParameters(msgspec.Struct):
    """The parameters of an input tensor. `binary_data_size` replaces its `data`."""

    binary_data_size: _Size | None = None


class InputTensor(msgspec.Struct):
    """An input tensor. `data` is flat or nested, in row-major order, with BYTES in base64."""

    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=4)]
    datatype: str
    data: list[Any] | None = None
    parameters: InputParameters | None = None


def decode_tensor(tensor: InputTensor, binary_data: bytes) -> np.ndarray | list[bytes]:
    """Return a numeric tensor's array, or a BYTES tensor's elements.

    Args:
        tensor: The request's only input.
        binary_data: The part of the body after the JSON.
    """
    location = f"The input {tensor.name!r}"
    binary_size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (binary_size is None) == (tensor.data is None):
        raise InputError(f"{location} must have either data or binary_data_size.")
    if len(binary_data) != (binary_size or 0):
        raise InputError(
            f"{location} has binary_data_size={binary_size}, but {len(binary_data)} bytes follow "
            "the JSON."
        )
    if tensor.datatype != "BYTES" and tensor.datatype not in _NUMERIC_TYPES:
        datatypes = ", ".join(["BYTES", *_NUMERIC_TYPES])
        raise InputError(
            f"{location} has the datatype {tensor.datatype!r}. Use one of {datatypes}."
        )
    try:
        if tensor.datatype == "BYTES":
            return _decode_elements(tensor, binary_data)
        return _decode_numbers(tensor, binary_data).reshape(tensor.shape)
    except (TypeError, ValueError, OverflowError, struct.error) as error:
        raise InputError(
            f"{location} is not a {tensor.datatype} tensor of shape {tensor.shape}: {error}."
        ) from None


def _decode_numbers(tensor: InputTensor, binary_data: bytes) -> np.ndarray:
    dtype = _NUMERIC_TYPES[tensor.datatype]
    if tensor.data is None:
        return np.frombuffer(binary_data, dtype)
    values = np.array(tensor.data, np.float64)  # null becomes NaN
    if dtype.kind == "f":
        return values
    limits = np.iinfo(dtype)
    if not ((values >= limits.min) & (values <= limits.max) & (values == values.round())).all():
        raise ValueError(f"its values must be integers from {limits.min} to {limits.max}")
    return values.astype(dtype)


def _decode_elements(tensor: InputTensor, binary_data: bytes) -> list[bytes]:
    element_count = math.prod(tensor.shape)
    if element_count > MAX_IMAGES_PER_REQUEST:
        raise HTTPException(
            413, f"The request has more than {MAX_IMAGES_PER_REQUEST} samples. Split it."
        )
    if tensor.data is not None:
        texts = np.array(tensor.data, object).reshape(element_count)
        try:
            return [base64.b64decode("".join(str.split(text)), validate=True) for text in texts]
        except (TypeError, ValueError):
            raise ValueError("each element must be a file's content in base64") from None
    elements = []
    offset = 0
    for _ in range(element_count):
        start = offset + _LENGTH_PREFIX.size
        offset = start + _LENGTH_PREFIX.unpack_from(binary_data, offset)[0]
        elements.append(binary_data[start:offset])
    if offset != len(binary_data):
        raise ValueError(f"its elements have {offset} bytes, and the data {len(binary_data)}")
    return elements


def encode_binary_data(values: Sequence[Any], datatype: str) -> bytes:
    """Return strings or numbers in the binary extension's layout. A None number becomes NaN."""
    if datatype != "BYTES":
        return np.array(values, _NUMERIC_TYPES[datatype]).tobytes()
    elements = (value.encode(errors="backslashreplace") for value in values)
    return b"".join(_LENGTH_PREFIX.pack(len(element)) + element for element in elements)
