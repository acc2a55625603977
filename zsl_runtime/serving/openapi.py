"""The OpenAPI document, which describes the input of the current model."""

import dataclasses
from typing import Any

import msgspec

import zsl_runtime
from zsl_runtime.inference.monitor_results import MonitorPrediction
from zsl_runtime.results import Prediction
from zsl_runtime.serving.model import ServedModel
from zsl_runtime.serving.open_inference import HEADER_LENGTH_NAME, InferenceRequest
from zsl_runtime.serving.options import RequestOptions

Schema = dict[str, Any]
_REFERENCE_TEMPLATE = "#/components/schemas/{name}"
_BINARY = {"type": "string", "format": "binary"}
_OBJECT = {"type": "object"}
_ERROR_DESCRIPTIONS = {
    400: "A parameter or the body is invalid.",
    401: "The token is missing or wrong.",
    403: "The Host or Origin header names another site.",
    404: "There is no such model or stream.",
    408: "The body did not arrive in time.",
    413: "The body or the number of samples exceeds its limit.",
    415: "The model does not take this type of body.",
    429: "The server is at a limit. Retry later.",
}
_PREDICTION_ERRORS = (400, 404, 408, 413, 415, 429)


def _create_reference(name: str) -> Schema:
    return {"$ref": _REFERENCE_TEMPLATE.format(name=name)}


def _create_content(schema: Schema, media_type: str = "application/json") -> Schema:
    return {media_type: {"schema": schema}}


def _create_array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _create_operation(
    summary: str,
    content: Schema | None = None,
    *,
    status_code: int = 200,
    error_codes: tuple[int, ...] = (),
    **fields: object,
) -> Schema:
    success: Schema = {"description": "Success."}
    if status_code != 204:
        success["content"] = content or _create_content(_OBJECT)
    errors = {str(code): _describe_error(code) for code in error_codes}
    return {"summary": summary, **fields, "responses": {str(status_code): success, **errors}}


def _describe_error(status_code: int) -> Schema:
    content = _create_content(_create_reference("Error"))
    return {"description": _ERROR_DESCRIPTIONS[status_code], "content": content}


def _create_schemas(model: ServedModel) -> Schema:
    """Return the named schemas, which are derived from the types that the server uses."""
    record_type = MonitorPrediction if model.spec.monitor else Prediction
    record_fields = [
        (item.name, item.type)
        for item in dataclasses.fields(record_type)
        if item.name != "is_first"
    ]
    types = [
        msgspec.defstruct("Record", record_fields),
        msgspec.defstruct("Error", [("error", str)]),
        RequestOptions,
        InferenceRequest,
    ]
    _, schemas = msgspec.json.schema_components(types, ref_template=_REFERENCE_TEMPLATE)
    schemas["Record"]["required"] = ["input", "status"]
    return schemas


def _list_query_parameters(options_schema: Schema) -> list[Schema]:
    return [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in options_schema["properties"].items()
    ]


def _describe_predict_body(model: ServedModel) -> Schema:
    spec = model.spec
    if spec.has_encoder:
        form = {"type": "object", "properties": {"file": _create_array(_BINARY)}}
        return {
            "description": "An image file's content, or multipart files under any field names.",
            "content": _create_content(_BINARY, "application/octet-stream")
            | _create_content(form, "multipart/form-data"),
        }
    cell = {"type": ["number", "string", "null"]}
    rows = [_create_array(cell) | {"minItems": spec.feature_dim, "maxItems": spec.feature_dim}]
    if spec.columns:
        rows.append({"type": "object", "properties": dict.fromkeys(spec.columns, cell)})
    return {
        "description": f"A row of {spec.feature_dim} values, or a list of consecutive rows.",
        "content": _create_content({"anyOf": [*rows, _create_array({"anyOf": rows})]}),
    }


def _describe_native_paths(model: ServedModel, parameters: list[Schema]) -> Schema:
    predict = _create_operation(
        "Label samples. Returns a record for each, in order; an unreadable one has status error.",
        _create_content(_create_array(_create_reference("Record"))),
        error_codes=_PREDICTION_ERRORS,
        parameters=parameters,
        requestBody={"required": True, **_describe_predict_body(model)},
    )
    metrics_content = _create_content({"type": "string"}, "text/plain")
    paths = {
        "/predict": {"post": predict},
        "/info": {"get": _create_operation("The model's name, hash, device, input and classes.")},
        "/health": {"get": _create_operation("Health check.", security=[])},
        "/metrics": {"get": _create_operation("Prometheus metrics.", metrics_content)},
    }
    if not model.spec.monitor:
        return paths
    open_stream = _create_operation(
        "Open a stream, which keeps a window between requests, and return its ID.",
        _create_content({"type": "object", "properties": {"stream": {"type": "string"}}}),
        status_code=201,
        error_codes=(400, 429),
        parameters=[parameter for parameter in parameters if parameter["name"] != "stream"],
    )
    close_stream = _create_operation(
        "Close a stream.",
        status_code=204,
        error_codes=(404,),
        parameters=[{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}],
    )
    return paths | {"/streams": {"post": open_stream}, "/streams/{id}": {"delete": close_stream}}


def _describe_open_inference_paths(model: ServedModel) -> Schema:
    name = {"name": "name", "in": "path", "required": True, "schema": {"enum": [model.name]}}
    header_length = {
        "name": HEADER_LENGTH_NAME,
        "in": "header",
        "description": "The size of the JSON, if binary tensor data follows it.",
        "schema": {"type": "integer"},
    }
    binary_content = _create_content(_BINARY, "application/octet-stream")
    infer = _create_operation(
        "Open Inference Protocol: inference.",
        _create_content(_OBJECT) | binary_content,
        error_codes=_PREDICTION_ERRORS,
        parameters=[name, header_length],
        requestBody={
            "required": True,
            "content": _create_content(_create_reference("InferenceRequest")) | binary_content,
        },
    )
    model_fields: Schema = {"parameters": [name], "error_codes": (404,)}
    operations = {
        "/v2": ("server metadata", {}),
        "/v2/health/live": ("server liveness", {"security": []}),
        "/v2/health/ready": ("server readiness", {"security": []}),
        "/v2/models/{name}": ("model metadata", model_fields),
        "/v2/models/{name}/ready": ("model readiness", model_fields),
    }
    paths = {
        path: {"get": _create_operation(f"Open Inference Protocol: {summary}.", **fields)}
        for path, (summary, fields) in operations.items()
    }
    return paths | {"/v2/models/{name}/infer": {"post": infer}}


def create_openapi_document(model: ServedModel, has_token: bool) -> Schema:
    """Return the OpenAPI 3.1 document."""
    schemas = _create_schemas(model)
    parameters = _list_query_parameters(schemas.pop("RequestOptions"))
    paths = _describe_native_paths(model, parameters) | _describe_open_inference_paths(model)
    access_code = 401 if has_token else 403
    for methods in paths.values():
        for operation in methods.values():
            if not (has_token and "security" in operation):
                operation["responses"][str(access_code)] = _describe_error(access_code)
    return {
        "openapi": "3.1.0",
        "info": {"title": f"zsl: {model.name}", "version": zsl_runtime.__version__},
        "paths": paths,
        "security": [{"token": []}] if has_token else [],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
