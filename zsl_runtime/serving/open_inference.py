"""The messages of the Open Inference Protocol (KServe v2), with the binary tensor extension."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from starlette.responses import Response

import zsl_runtime
from zsl_runtime.errors import InputError
from zsl_runtime.preprocessing.base import Batch
from zsl_runtime.preprocessing.pixels import CHANNEL_COUNTS
from zsl_runtime.readers.sample_ref import SampleRef, list_frames
from zsl_runtime.results import Prediction
from zsl_runtime.serving.bodies import decode_json, encode_json
from zsl_runtime.serving.config import MAX_IMAGES_PER_REQUEST
from zsl_runtime.serving.model import ServedModel
from zsl_runtime.serving.options import RequestOptions, convert_options
from zsl_runtime.serving.tensors import InputTensor, decode_tensor, encode_binary_data

MODEL_VERSION = "1"
HEADER_LENGTH_NAME = "Inference-Header-Content-Length"
# Parameters that the clients of Triton and MLServer send, and that change no prediction.
_TRANSPORT_PARAMETERS = {
    "binary_data_output",
    "content_type",
    "headers",
    "priority",
    "sequence_end",
    "sequence_start",
    "timeout",
}


class OutputParameters(msgspec.Struct, forbid_unknown_fields=True):
    """The parameters of a requested output."""

    binary_data: bool | None = None
    content_type: str | None = None


class RequestedOutput(msgspec.Struct):
    """An output tensor that the response must have."""

    name: str
    parameters: OutputParameters | None = None


class InferenceRequest(msgspec.Struct):
    """An inference request. `parameters` takes the query parameters of /predict."""

    inputs: Annotated[list[InputTensor], msgspec.Meta(min_length=1, max_length=1)]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[RequestedOutput] | None = None


class ParsedRequest(NamedTuple):
    """A validated request. `outputs` has whether each requested output is binary, by name."""

    request_id: str | None
    samples: Batch | np.ndarray
    options: RequestOptions
    outputs: dict[str, bool]


def describe_server() -> dict[str, Any]:
    """Return the server metadata."""
    return {"name": "zsl", "version": zsl_runtime.__version__, "extensions": ["binary_tensor_data"]}


def get_output_datatypes(model: ServedModel) -> dict[str, str]:
    """Return the datatype of each output, by name. `record` is a whole record, as JSON."""
    monitor = model.spec.monitor
    numeric_names = ["confidence", "novelty"] + ["abnormality"] * bool(monitor and monitor.detector)
    return {
        **dict.fromkeys(["status", "label", "nearest"], "BYTES"),
        **dict.fromkeys(numeric_names, "FP32"),
        **dict.fromkeys(["error", "record"], "BYTES"),
    }


def describe_model(model: ServedModel) -> dict[str, Any]:
    """Return the model metadata."""
    spec = model.spec
    return {
        "name": model.name,
        "versions": [MODEL_VERSION],
        "platform": "zsl",
        "inputs": [
            {"name": "image", "datatype": "BYTES", "shape": [-1]}
            if spec.has_encoder
            else {"name": "features", "datatype": "FP32", "shape": [-1, spec.feature_dim]}
        ],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": [-1]}
            for name, datatype in get_output_datatypes(model).items()
        ],
    }


def parse_request(model: ServedModel, body: bytes, header_length: str | None) -> ParsedRequest:
    """Parse `body`, whose first `header_length` bytes, or by default all, are JSON."""
    json_size = len(body)
    if header_length is not None:
        if not (header_length.isdecimal() and float(header_length) <= len(body)):
            raise InputError(
                f"{HEADER_LENGTH_NAME} must be an integer up to the body's {len(body)} bytes, "
                f"not {header_length!r}."
            )
        json_size = int(float(header_length))
    try:
        request = msgspec.convert(decode_json(body[:json_size]), InferenceRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"The inference request is invalid: {error}.") from None
    parameters = dict(request.parameters or {})
    if sequence_id := parameters.pop("sequence_id", None):  # Triton's name for a stream
        parameters["stream"] = str(sequence_id)
    options = {key: value for key, value in parameters.items() if key not in _TRANSPORT_PARAMETERS}
    (tensor,) = request.inputs
    convert_values = _convert_images if model.spec.has_encoder else _convert_rows
    return ParsedRequest(
        request.id,
        convert_values(decode_tensor(tensor, body[json_size:]), tensor, model),
        convert_options(options),
        _select_outputs(model, request.outputs, parameters.get("binary_data_output") is True),
    )


def _convert_rows(values: Any, tensor: InputTensor, model: ServedModel) -> np.ndarray:
    feature_dim = model.spec.feature_dim
    if tensor.datatype == "BYTES" or values.ndim > 2 or values.shape[-1:] != (feature_dim,):
        raise InputError(
            f"This model takes numbers of shape [-1, {feature_dim}], not {tensor.datatype} of "
            f"shape {tensor.shape}."
        )
    with np.errstate(over="ignore"):  # the preprocessor reports an infinite value
        return values.reshape(-1, feature_dim).astype(np.float32)


def _convert_images(values: Any, tensor: InputTensor, model: ServedModel) -> Batch:
    if tensor.datatype == "BYTES":
        frames = list(map(list_frames, values))
        errors = {
            index: f"This TIFF file has {len(refs)} pages. Send each separately, or use /predict."
            for index, refs in enumerate(frames)
            if len(refs) > 1
        }
        return Batch(range(len(frames)), [refs[0] for refs in frames], errors)
    if tensor.datatype != "UINT8" or values.ndim != 4 or values.shape[3] not in CHANNEL_COUNTS:
        raise InputError(
            "This model takes image files as BYTES of shape [-1], or RGB pixels as UINT8 of shape "
            f"[-1, height, width, 3], not {tensor.datatype} of shape {tensor.shape}."
        )
    refs = list(map(SampleRef, values[: MAX_IMAGES_PER_REQUEST + 1]))  # one more is a 413 error
    return Batch(range(len(refs)), refs, {})


def _select_outputs(
    model: ServedModel, outputs: list[RequestedOutput] | None, is_binary_by_default: bool
) -> dict[str, bool]:
    names = list(get_output_datatypes(model))
    selected = {}
    for output in outputs or map(RequestedOutput, names):
        if output.name not in names:
            raise InputError(f"There is no output {output.name!r}. Choose from {', '.join(names)}.")
        is_binary = output.parameters.binary_data if output.parameters else None
        selected[output.name] = is_binary_by_default if is_binary is None else is_binary
    return selected


def _list_values(predictions: Sequence[Prediction], name: str, datatype: str) -> list[Any]:
    if name == "record":
        return [json.dumps(prediction.to_dict()) for prediction in predictions]
    values = [getattr(prediction, name) for prediction in predictions]
    return [value or "" for value in values] if datatype == "BYTES" else values


def create_response(
    model: ServedModel, request: ParsedRequest, predictions: Sequence[Prediction]
) -> Response:
    """Return the inference response: its JSON, and then the data of the binary outputs."""
    datatypes = get_output_datatypes(model)
    outputs = []
    binary_parts = []
    for name, is_binary in request.outputs.items():
        values = _list_values(predictions, name, datatypes[name])
        output: dict[str, Any] = {"name": name, "datatype": datatypes[name], "shape": [len(values)]}
        if is_binary:
            binary_parts.append(encode_binary_data(values, datatypes[name]))
            output["parameters"] = {"binary_data_size": len(binary_parts[-1])}
        else:
            output["data"] = values
        outputs.append(output)
    message = {"model_name": model.name, "model_version": MODEL_VERSION, "outputs": outputs}
    if request.request_id is not None:
        message["id"] = request.request_id
    content = encode_json(message)
    if not binary_parts:
        return Response(content, media_type="application/json")
    return Response(
        b"".join([content, *binary_parts]),
        headers={HEADER_LENGTH_NAME: str(len(content))},
        media_type="application/octet-stream",
    )
