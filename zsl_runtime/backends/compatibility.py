"""A workaround for onnxruntime 1.23.0 and 1.23.1, of which JetPack 6 ships the former.

Their shape inference cannot read an initializer of more than 127 bytes (microsoft/onnxruntime
#26261), so they reject a `Split` node with 16 or more int64 sizes. Every cascade encoder has one.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from zsl_runtime.bundle.graph_validation import Schema, build_model_class

AFFECTED_VERSIONS = ("1.23.0", "1.23.1")
_MAX_SPLIT_OUTPUTS = 15
_INT64 = 7  # TensorProto.INT64
# Protobuf preserves the fields of onnx.proto that are not declared here.
_SCHEMA: Schema = {
    "Model": [("graph", 7, "Graph")],
    "Graph": [("nodes", 1, "Node"), ("initializers", 5, "Tensor")],
    "Node": [
        ("inputs", 1, "bytes"),
        ("outputs", 2, "bytes"),
        ("op_type", 4, "bytes"),
        ("attributes", 5, "bytes"),
    ],
    "Tensor": [
        ("dims", 1, "int64"),
        ("data_type", 2, "int32"),
        ("name", 8, "bytes"),
        ("raw_data", 9, "bytes"),
    ],
}


@cache
def _get_model_class() -> Any:
    return build_model_class(_SCHEMA)


def _chain_split(graph: Any, node: Any, sizes: list[int]) -> Iterator[Any]:
    """Yield `Split` nodes that each pass their remainder to the next, and add their sizes."""
    input_name = node.inputs[0]
    step = _MAX_SPLIT_OUTPUTS - 1
    for start in range(0, len(sizes), step):
        end = start + step
        prefix = node.outputs[start]
        outputs = node.outputs[start:end]
        output_sizes = sizes[start:end]
        if end < len(sizes):
            outputs.append(prefix + b"/remainder")
            output_sizes.append(sum(sizes[end:]))
        graph.initializers.add(
            name=[prefix + b"/sizes"],
            dims=[len(outputs)],
            data_type=[_INT64],
            raw_data=[np.array(output_sizes, "<i8").tobytes()],
        )
        yield type(node)(
            op_type=node.op_type,
            attributes=node.attributes,
            inputs=[input_name, prefix + b"/sizes"],
            outputs=outputs,
        )
        input_name = outputs[-1]


def limit_split_outputs(content: bytes) -> bytes:
    """Return an equivalent ONNX model in which no top-level `Split` has more than 15 sizes."""
    model = _get_model_class().FromString(content)
    (graph,) = model.graph
    initializers = {name: tensor for tensor in graph.initializers for name in tensor.name}
    nodes: list[Any] = []
    for node in graph.nodes:
        is_wide_split = node.op_type == [b"Split"] and len(node.outputs) > _MAX_SPLIT_OUTPUTS
        tensor = initializers.get(node.inputs[-1]) if is_wide_split else None
        if tensor is not None and len(node.inputs) == 2 and tensor.raw_data:
            sizes = np.frombuffer(tensor.raw_data[-1], "<i8").tolist()
            nodes.extend(_chain_split(graph, node, sizes))
        else:
            nodes.append(node)
    if len(nodes) == len(graph.nodes):
        return content
    del graph.nodes[:]
    graph.nodes.extend(nodes)
    return model.SerializeToString()
