"""From torch functions to portable ONNX graphs: one file, IR 8, opset 18, no machine paths."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

import onnx
import onnxscript
import torch
from torch import Tensor, nn

from zsl_export.graphs.embedding_table import convert_embeddings_to_fp16
from zsl_runtime.errors import InputError, ZslError
from zsl_train.core.head import Head
from zsl_train.encoders.fusion import AnyImageEncoder
from zsl_train.encoders.text import TextModel

IR_VERSION = 8
OPSET = 18

TensorFunction = Callable[..., Tensor | tuple[Tensor, ...]]


class _FunctionModule(nn.Module):
    """Wraps a module, or a method of one, so that the module's tensors become initializers."""

    def __init__(self, function: TensorFunction) -> None:
        super().__init__()
        self.module = function.__self__ if inspect.ismethod(function) else function
        self._method_name = function.__name__ if inspect.ismethod(function) else "__call__"

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return getattr(self.module, self._method_name)(*inputs)


class _FloatCast(nn.Module):
    """An encoder's first node: TensorRT accepts uint8 only as a graph's input."""

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.float()


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence the exporter's and the quantiser's warnings, which a user cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)


@cache
def _cache_function_signatures() -> None:
    """Make onnxscript parse each of its functions once, which halves the time of an export.

    For every graph, PyTorch reads `function_ir` of about 500 functions, which parses their source.
    """
    function_type = onnxscript.TracedOnnxFunction
    attribute = vars(function_type).get("function_ir")
    if isinstance(attribute, property) and attribute.fget and not attribute.fset:
        function_type.function_ir = property(cache(attribute.fget))  # type: ignore[method-assign,assignment]


def serialize_portable(model: onnx.ModelProto) -> bytes:
    """Serialise `model` at `IR_VERSION`, after clearing its metadata, which holds stack traces.

    Raises:
        ZslError: If it needs more than the standard operator set `OPSET`.
    """
    graph = model.graph
    del graph.value_info[:]
    for messages in ([model], [graph], graph.node, graph.input, graph.output, graph.initializer):
        for message in messages:
            message.ClearField("doc_string")
            message.ClearField("metadata_props")
    domains = {node.domain for node in graph.node} | {""}
    opsets = {
        opset.domain: opset.version for opset in model.opset_import if opset.domain in domains
    }
    if opsets != {"": OPSET} or model.functions:
        raise ZslError(
            f"The graph needs the operator sets {opsets}; only standard {OPSET} is portable."
        )
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    model.ir_version = IR_VERSION
    return model.SerializeToString()


def _name_dynamic_axes(graph: onnx.GraphProto, axis_names: Mapping[str, str]) -> None:
    """Name each input's first axis. Every output's first axis is that of the first input."""
    for value in graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = axis_names[value.name]
    first_axis_name = next(iter(axis_names.values()))
    for value in graph.output:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                dim.dim_param = first_axis_name if axis == 0 else "rows"


def trace_function(
    function: TensorFunction,
    inputs: Mapping[str, tuple[Tensor, str]],
    output_names: Sequence[str],
) -> bytes:
    """Return the portable graph of a module or of one of its methods.

    Args:
        function: The module or the method. It is called with positional arguments.
        inputs: By graph input name, an example and the name of its first axis, which is dynamic.
            An example must have at least two rows, or the exporter may make that axis static.
        output_names: A graph output name for each result.
    """
    _cache_function_signatures()
    with suppress_warnings(), torch.no_grad():
        try:
            program = torch.onnx.export(
                _FunctionModule(function).eval(),
                tuple(example for example, _ in inputs.values()),
                input_names=list(inputs),
                output_names=list(output_names),
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ZslError(
                f"PyTorch cannot export the graph of {output_names[0]!r}: {cause}"
            ) from error
    assert program is not None
    model = program.model_proto
    _name_dynamic_axes(model.graph, {name: axis_name for name, (_, axis_name) in inputs.items()})
    return serialize_portable(model)


def trace_head(head: Head, features: Tensor, descriptions: Tensor) -> dict[str, bytes]:
    """Return the graphs of `embed`, `entry`, `score` and `teach`, by bundle member name.

    The first rows of `features` and of `descriptions` are the example inputs, repeated if too few.
    """
    features = features[torch.arange(2) % len(features)]
    descriptions = descriptions[torch.arange(3) % len(descriptions)]
    with torch.no_grad():
        embeddings, _ = head.embed(features)
        entries = head.entry(descriptions)
    class_indices = torch.arange(3).repeat_interleave(entries.shape[1])
    score_inputs = {
        "embeddings": (embeddings, "batch"),
        "bank": (entries.flatten(0, 1).clone(), "rows"),
        "owners": (class_indices, "rows"),
        "seen": (class_indices == 0, "rows"),
    }
    teach_inputs = {
        "rows": (entries[:2].clone(), "classes"),
        "means": (embeddings, "classes"),
        "weights": (torch.ones(2), "classes"),
    }
    return {
        "embed.onnx": trace_function(
            head.embed, {"features": (features, "batch")}, ["embeddings", "signals"]
        ),
        "entry.onnx": trace_function(
            head.entry, {"descriptions": (descriptions, "classes")}, ["entries"]
        ),
        "score.onnx": trace_function(head.score, score_inputs, ["scores"]),
        "teach.onnx": trace_function(head.teach, teach_inputs, ["taught"]),
    }


def check_weight_size(model: nn.Module, description: str) -> None:
    """Raise InputError if the weights of `model` cannot fit in one ONNX file."""
    tensors = {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}
    byte_count = sum(tensor.nbytes for tensor in tensors.values())
    if byte_count > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError(
            f"The {description} has {byte_count / 2**30:.1f} GiB of weights, and an ONNX graph "
            "holds at most 2 GiB. Train with a smaller one."
        )


def trace_encoder(encoder: AnyImageEncoder) -> bytes:
    """Return the fp32 graph. `encoder` moves to the CPU, so that every machine traces the same."""
    check_weight_size(encoder, f"encoder {encoder.spec.name!r}")
    image_size = encoder.spec.image_size
    pixels = torch.zeros(2, image_size, image_size, 3, dtype=torch.uint8)
    return trace_function(
        nn.Sequential(_FloatCast(), encoder.cpu()), {"pixels": (pixels, "batch")}, ["features"]
    )


def trace_text_encoder(model: TextModel) -> bytes:
    """Return the graph from token ids and their attention mask to text vectors."""
    model = convert_embeddings_to_fp16(model)
    check_weight_size(model, f"text encoder {model.spec.name!r}")
    ids = torch.ones(2, model.spec.window, dtype=torch.int64)
    mask = torch.ones_like(ids).tril(diagonal=3)  # padded, so that tracing keeps the masking
    return trace_function(model, {"ids": (ids, "batch"), "mask": (mask, "batch")}, ["vectors"])
