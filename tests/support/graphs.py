"""Inspection of serialised ONNX graphs."""

from collections import Counter

import onnx


def count_op_types(graph):
    return Counter(node.op_type for node in onnx.load_from_string(graph).graph.node)


def list_uint8_values(graph):
    """Return the names of the uint8 tensors that nodes produce. TensorRT refuses them."""
    inferred = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), strict_mode=True)
    return [
        value.name
        for value in inferred.graph.value_info
        if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    ]
