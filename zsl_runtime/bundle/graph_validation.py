"""Validation of an ONNX graph before onnxruntime loads it: no external data, no native code."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

# Each message's fields as (name, number, type). A capitalised type is a nested message.
Schema = dict[str, list[tuple[str, int, str]]]

# The fields of onnx.proto that validation needs. Declaring all as repeated exposes every
# occurrence, even of a singular field.
_SCHEMA: Schema = {
    "Model": [("graph", 7, "Graph"), ("training_info", 20, "bytes"), ("functions", 25, "bytes")],
    "Graph": [
        ("nodes", 1, "Node"),
        ("initializers", 5, "Tensor"),
        ("sparse_initializers", 15, "bytes"),
    ],
    "Node": [("op_type", 4, "bytes"), ("attributes", 5, "Attribute"), ("domain", 7, "bytes")],
    "Attribute": [
        ("tensor", 5, "Tensor"),
        ("graph", 6, "Graph"),
        ("tensors", 10, "Tensor"),
        ("graphs", 11, "Graph"),
        ("sparse_tensor", 22, "bytes"),
        ("sparse_tensors", 23, "bytes"),
    ],
    "Tensor": [("external_data", 13, "bytes"), ("data_location", 14, "int64")],
}
_STANDARD_DOMAINS = {b"", b"ai.onnx"}
_ORT_FORMAT_IDENTIFIER = b"ORTM"


def build_model_class(schema: Schema) -> Any:
    """Build the protobuf class of the `Model` message in `schema`, with every field repeated."""
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="onnx_subset.proto")
    for message_name, fields in schema.items():
        message_type = file.message_type.add(name=message_name)
        for name, number, type_name in fields:
            field = message_type.field.add(
                name=name, number=number, label=field_proto.LABEL_REPEATED
            )
            if type_name in schema:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = field_proto.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


@cache
def _get_model_class() -> Any:
    return build_model_class(_SCHEMA)


def _validate_message(proto: Any) -> None:
    for field, values in proto.ListFields():
        if field.message_type:
            for value in values:
                _validate_message(value)
        elif field.name == "domain":
            if not set(values) <= _STANDARD_DOMAINS:
                op_type = b"".join(proto.op_type)
                raise ValueError(f"it uses the operator {op_type!r}, which is not allowed")
        elif field.name == "external_data" or (field.name == "data_location" and any(values)):
            raise ValueError("it refers to data in another file")
        elif field.name not in ("op_type", "data_location"):
            raise ValueError("it holds functions, sparse tensors or training data")


def validate_graph(graph: bytes) -> None:
    """Raise ValueError unless `graph` is self-contained and uses only standard operators."""
    if graph[4:8] == _ORT_FORMAT_IDENTIFIER:  # onnxruntime would not parse it as ONNX
        raise ValueError("it is not an ONNX graph")
    try:
        _validate_message(_get_model_class().FromString(graph))
    except message.DecodeError as error:
        raise ValueError("it is not an ONNX graph") from error
