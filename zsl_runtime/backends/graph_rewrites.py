"""Load-time rewrites of an encoder graph for one provider. The bundle keeps standard operators."""

from collections import Counter
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np

from zsl_runtime.bundle.graph_validation import Schema, build_model_class

_CONTRIB_DOMAIN = b"com.microsoft"
_FLOAT_ATTRIBUTE = 1  # AttributeProto.FLOAT
_INT_ATTRIBUTE = 2
_SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]
_MOVE_TOKENS_LAST = [0, 2, 3, 1]
# Protobuf preserves the fields of onnx.proto that are not declared here.
_SCHEMA: Schema = {
    "Model": [("graph", 7, "Graph"), ("opsets", 8, "Opset")],
    "Opset": [("domain", 1, "bytes"), ("version", 2, "int64")],
    "Graph": [("nodes", 1, "Node"), ("initializers", 5, "Tensor")],
    "Node": [
        ("inputs", 1, "bytes"),
        ("outputs", 2, "bytes"),
        ("op_type", 4, "bytes"),
        ("attributes", 5, "Attribute"),
        ("domain", 7, "bytes"),
    ],
    "Attribute": [
        ("name", 1, "bytes"),
        ("f", 2, "float"),
        ("i", 3, "int64"),
        ("ints", 8, "int64"),
        ("type", 20, "int32"),
    ],
    "Tensor": [("name", 8, "bytes"), ("raw_data", 9, "bytes")],
}


@cache
def _get_model_class() -> Any:
    return build_model_class(_SCHEMA)


class _MismatchError(Exception):
    """The nodes differ from the pattern."""


class _GraphIndex:
    """Matches chains of nodes backwards, from a value to its producer."""

    def __init__(self, graph: Any) -> None:
        self._producers = {name: node for node in graph.nodes for name in node.outputs}
        self._use_counts = Counter(name for node in graph.nodes for name in node.inputs)
        self._initializers = {name: item for item in graph.initializers for name in item.name}
        self.matched_nodes: list[Any] = []

    def match_producer(self, value: bytes, op_type: bytes, ints: list[int] | None = None) -> Any:
        """Return the inputs of the node that produces `value`, which only one node may read.

        `ints` is the value of its only attribute; by default, it has none.
        """
        node = self._producers.get(value)
        if node is None or node.op_type != [op_type] or self._use_counts[value] != 1:
            raise _MismatchError
        if [list(attribute.ints) for attribute in node.attributes] != ([ints] if ints else []):
            raise _MismatchError
        self.matched_nodes.append(node)
        return node.inputs

    def read_shape(self, name: bytes, rank: int) -> list[int]:
        """Return a constant `Reshape` target of `rank` axes, which keeps the first two."""
        tensor = self._initializers.get(name)
        content = b"" if tensor is None else b"".join(tensor.raw_data)
        if len(content) != 8 * rank or any(content[:16]):
            raise _MismatchError
        return np.frombuffer(content, "<i8").tolist()

    def match_head_split(self, value: bytes, permutation: list[int]) -> tuple[bytes, int]:
        """Return the (images, tokens, features) source of the heads in `value`, and their count."""
        (heads,) = self.match_producer(value, b"Transpose", permutation)
        source, shape = self.match_producer(heads, b"Reshape")
        return source, self.read_shape(shape, 4)[2]


def _match_attention(index: _GraphIndex, merge_node: Any) -> tuple[list[bytes], int]:
    """Return the queries, keys and values, and the head count, of the attention before a node."""
    if merge_node.op_type != [b"Reshape"] or index.read_shape(merge_node.inputs[1], 3)[2] != -1:
        raise _MismatchError
    (heads,) = index.match_producer(merge_node.inputs[0], b"Transpose", _SWAP_TOKENS_AND_HEADS)
    weights, value_heads = index.match_producer(heads, b"MatMul")
    (logits,) = index.match_producer(weights, b"Softmax")
    query_heads, key_heads = index.match_producer(logits, b"MatMul")
    queries, head_count = index.match_head_split(query_heads, _SWAP_TOKENS_AND_HEADS)
    keys, key_head_count = index.match_head_split(key_heads, _MOVE_TOKENS_LAST)
    values, value_head_count = index.match_head_split(value_heads, _SWAP_TOKENS_AND_HEADS)
    if not 0 < head_count == key_head_count == value_head_count:
        raise _MismatchError
    return [queries, keys, values], head_count


def fuse_attention(content: bytes) -> bytes:
    """Replace each attention of an exported GPU graph with onnxruntime's `MultiHeadAttention`.

    On CUDA, that operator selects flash attention where it can. Other graphs are not changed.
    """
    model = _get_model_class().FromString(content)
    (graph,) = model.graph
    index = _GraphIndex(graph)
    removed_outputs: set[bytes] = set()
    for node in graph.nodes:
        index.matched_nodes.clear()
        try:
            inputs, head_count = _match_attention(index, node)
        except (_MismatchError, ValueError, IndexError):  # onnxruntime reports a malformed node
            continue
        removed_outputs.update(name for matched in index.matched_nodes for name in matched.outputs)
        node.op_type[:] = [b"MultiHeadAttention"]
        node.domain[:] = [_CONTRIB_DOMAIN]
        node.inputs[:] = inputs
        del node.attributes[:]
        node.attributes.add(name=[b"num_heads"], type=[_INT_ATTRIBUTE], i=[head_count])
        # The export folds the scale into the queries.
        node.attributes.add(name=[b"scale"], type=[_FLOAT_ATTRIBUTE], f=[1.0])
    if not removed_outputs:
        return content
    nodes = [node for node in graph.nodes if removed_outputs.isdisjoint(node.outputs)]
    del graph.nodes[:]
    graph.nodes.extend(nodes)
    model.opsets.add(domain=[_CONTRIB_DOMAIN], version=[1])
    return model.SerializeToString()


def move_cast_first(content: bytes) -> bytes:
    """Swap a `Transpose` of the uint8 input with the `Cast` after it, as format 1 bundles need.

    TensorRT accepts uint8 only as a graph's input.
    """
    model = _get_model_class().FromString(content)
    (graph,) = model.graph
    for transpose in graph.nodes:
        if transpose.op_type != [b"Transpose"] or transpose.inputs != [b"pixels"]:
            continue
        readers = [node for node in graph.nodes if set(node.inputs) & set(transpose.outputs)]
        if [node.op_type for node in readers] == [[b"Cast"]]:
            (cast,) = readers
            originals = [deepcopy(cast), deepcopy(transpose)]
            for node, original in zip((transpose, cast), originals, strict=True):
                node.op_type[:] = original.op_type
                del node.attributes[:]
                node.attributes.extend(original.attributes)
            return model.SerializeToString()
    return content
