"""What training learned about a table's numeric columns, which prediction applies."""

import math
import re

import numpy as np
from google.protobuf.message import DecodeError

from zsl_runtime.bundle.graph_validation import Schema, build_model_class
from zsl_runtime.bundle.stored import StoredStruct

_INITIALIZER_FIELDS: Schema = {
    "Model": [("graph", 7, "Graph")],
    "Graph": [("initializers", 5, "Tensor")],
    "Tensor": [("name", 8, "bytes"), ("raw_data", 9, "bytes")],
}
# The initializers' names in the bundles of zsl 0.1.0, and in format 1 runs that are exported today.
_OOD_TENSOR_PATTERN = re.compile(rb"(?:owner\.strangeness|module\.ood_detector)\.(mean|scale)")
_RANGE_DEVIATIONS = 3


class ColumnSchema(StoredStruct, frozen=True):
    """One numeric column of a training table."""

    name: str
    low: float  # the smallest training value
    high: float  # the largest
    has_percent_sign: bool = False  # if so, cells were divided by 100
    unit: str = ""  # from the row of units or from the header; empty if there was none


def estimate_schema(columns: list[str], embed_graph: bytes = b"") -> list[ColumnSchema]:
    """Return a schema for a format 1 bundle, which stores none.

    The ranges come from the mean and the scale of the OOD detector in `embed_graph`. Without
    those they are infinite, and so settle no ambiguous number.
    """
    mean, scale = _read_ood_tensors(embed_graph) if embed_graph else (b"", b"")
    if not len(mean) == len(scale) == 4 * len(columns):
        return [ColumnSchema(name=name, low=-math.inf, high=math.inf) for name in columns]
    centers = np.frombuffer(mean, "<f4").tolist()
    radii = [_RANGE_DEVIATIONS / (value or math.nan) for value in np.frombuffer(scale, "<f4")]
    return [
        ColumnSchema(name=name, low=center - float(radius), high=center + float(radius))
        for name, center, radius in zip(columns, centers, radii, strict=True)
    ]


def _read_ood_tensors(embed_graph: bytes) -> list[bytes]:
    try:
        graphs = build_model_class(_INITIALIZER_FIELDS).FromString(embed_graph).graph
    except DecodeError:
        graphs = []
    contents = {
        match[1]: b"".join(tensor.raw_data)
        for graph in graphs
        for tensor in graph.initializers
        if (match := _OOD_TENSOR_PATTERN.fullmatch(b"".join(tensor.name)))
    }
    return [contents.get(b"mean", b""), contents.get(b"scale", b"")]
