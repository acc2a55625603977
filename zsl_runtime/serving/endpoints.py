"""The routes and their handlers. A handler's name is its `handler` label in the metrics."""

from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from zsl_runtime.inference.scheduler import BatchScheduler
from zsl_runtime.serving import bodies, metrics, open_inference
from zsl_runtime.serving.config import ServerConfig
from zsl_runtime.serving.limits import RequestLimiter
from zsl_runtime.serving.model import ServedModel
from zsl_runtime.serving.openapi import create_openapi_document
from zsl_runtime.serving.options import parse_query
from zsl_runtime.serving.reloading import ModelReloader
from zsl_runtime.serving.service import (
    MAX_INLINE_BYTES,
    MAX_INLINE_SAMPLES,
    PredictionService,
    create_records,
    run_blocking,
)
from zsl_runtime.serving.streams import StreamRegistry

_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/docs": ("docs.html", "text/html"),
    "/static/style.css": ("style.css", "text/css"),
    **{
        f"/static/{name}": (name, "text/javascript")
        for name in ("common.js", "index.js", "docs.js")
    },
}
_STATIC_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src blob: data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
}
_HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_MODEL_HASH_HEADER = b"zsl-model-sha256"
# These need no token, as they reveal nothing about the model.
PUBLIC_PATHS = frozenset([*_STATIC_FILES, *_HEALTH_PATHS])


def create_json_response(value: object, status_code: int = 200) -> Response:
    """Return `value` as JSON."""
    return Response(bodies.encode_json(value), status_code, media_type="application/json")


class Endpoints:
    """The handlers, and the state that they share.

    Attributes:
        scheduler: The owner must close it.
    """

    def __init__(self, reloader: ModelReloader, config: ServerConfig) -> None:
        self._reloader = reloader
        self._has_token = config.token is not None
        self._limiter = RequestLimiter(config)
        self._streams = StreamRegistry(config.stream_timeout)
        self.metrics = metrics.ServerMetrics()
        self.metrics.add_gauge(
            "zsl_queued_requests",
            "Prediction requests that are waiting or running.",
            lambda: self._limiter.queued_count,
        )
        self.metrics.add_gauge("zsl_open_streams", "Open streams.", self._streams.count_streams)
        self.scheduler = BatchScheduler(
            reloader.model.predictor.threads,
            self.metrics.record_batch,
            low_latency=config.low_latency,
        )
        self._service = PredictionService(self.scheduler, self._streams, self._limiter)

    def list_routes(self) -> list[Route]:
        """Return the routes, in the order that they are matched."""
        return [
            Route("/predict", self.predict, methods=["POST"]),
            *(Route(f"{path}/infer", self.infer, methods=["POST"]) for path in _MODEL_PATHS),
            Route("/streams", self.open_stream, methods=["POST"]),
            Route("/streams/{id}", self.close_stream, methods=["DELETE"]),
            *(Route(path, self.check_health) for path in _HEALTH_PATHS),
            *(Route(f"{path}/ready", self.check_model_ready) for path in _MODEL_PATHS),
            *(Route(path, self.get_model_metadata) for path in _MODEL_PATHS),
            Route("/v2", self.get_server_metadata),
            Route("/info", self.get_info),
            Route("/metrics", self.get_metrics),
            Route("/openapi.json", self.get_openapi_document),
            *(Route(path, self.get_static_file) for path in _STATIC_FILES),
        ]

    async def predict(self, request: Request) -> Response:
        """Answer an image, multipart files or JSON rows with a list of records."""
        options = parse_query(request.scope["query_string"])
        async with self._limiter.admit_request(request) as body:
            model = self._reloader.model
            effective_options = self._service.get_effective_options(options)
            inline = len(body) <= MAX_INLINE_BYTES
            samples: object
            if model.spec.has_encoder:
                image_files = await bodies.read_files(request.headers, body)
                samples = await run_blocking(bodies.batch_files, image_files, inline=inline)
            else:
                samples = await run_blocking(
                    bodies.parse_rows, body, model.spec.feature_dim, inline=inline
                )
            predictions = await self._service.predict_samples(request, model, samples, options)

            def create_response() -> Response:
                self.metrics.record_predictions(predictions)
                return create_json_response(create_records(predictions, samples, effective_options))

            inline = len(predictions) <= MAX_INLINE_SAMPLES
            return _add_model_hash(await run_blocking(create_response, inline=inline), model)

    async def infer(self, request: Request) -> Response:
        """Answer an inference request of the Open Inference Protocol."""
        self._check_model_name(request)
        if request.scope["query_string"]:
            raise HTTPException(400, "Give options in the request's parameters, not in the query.")
        async with self._limiter.admit_request(request) as body:
            model = self._reloader.model
            header_length = request.headers.get(open_inference.HEADER_LENGTH_NAME)
            inline = len(body) <= MAX_INLINE_BYTES
            parsed = await run_blocking(
                open_inference.parse_request, model, body, header_length, inline=inline
            )
            predictions = await self._service.predict_samples(
                request, model, parsed.samples, parsed.options
            )

            def create_response() -> Response:
                self.metrics.record_predictions(predictions)
                return open_inference.create_response(model, parsed, predictions)

            inline = len(predictions) <= MAX_INLINE_SAMPLES
            return _add_model_hash(await run_blocking(create_response, inline=inline), model)

    async def open_stream(self, request: Request) -> Response:
        """Open a stream with the options in the query, and return its ID."""
        options = parse_query(request.scope["query_string"])
        stream_id = self._streams.open_stream(self._reloader.model, options)
        return create_json_response({"stream": stream_id}, 201)

    async def close_stream(self, request: Request) -> Response:
        """Close a stream."""
        self._streams.close_stream(request.path_params["id"])
        return Response(status_code=204)

    async def check_health(self, request: Request) -> Response:
        """Answer 200: the server listens only while it has a working model."""
        return create_json_response({"live": True, "ready": True})

    async def check_model_ready(self, request: Request) -> Response:
        """Answer 200 if the path names the served model."""
        self._check_model_name(request)
        return create_json_response({"name": self._reloader.model.name, "ready": True})

    async def get_model_metadata(self, request: Request) -> Response:
        """Return the model's input and output tensors."""
        self._check_model_name(request)
        return create_json_response(open_inference.describe_model(self._reloader.model))

    async def get_server_metadata(self, request: Request) -> Response:
        """Return the server's version and protocol extensions."""
        return create_json_response(open_inference.describe_server())

    async def get_info(self, request: Request) -> Response:
        """Return the model's input and classes."""
        return create_json_response(self._reloader.model.describe())

    async def get_metrics(self, request: Request) -> Response:
        """Return the Prometheus metrics."""
        content = self.metrics.format_metrics(self._reloader.model)
        return Response(content, media_type=metrics.CONTENT_TYPE)

    async def get_openapi_document(self, request: Request) -> Response:
        """Return the OpenAPI document of the current model."""
        return create_json_response(create_openapi_document(self._reloader.model, self._has_token))

    async def get_static_file(self, request: Request) -> Response:
        """Return a page, a script or the style sheet."""
        name, media_type = _STATIC_FILES[request.scope["path"].rstrip("\n")]
        content = (files("zsl_runtime.serving") / "static" / name).read_bytes()
        return Response(content, headers=_STATIC_HEADERS, media_type=media_type)

    def _check_model_name(self, request: Request) -> None:
        expected = self._reloader.model.name
        name = request.path_params["name"]
        version = request.path_params.get("version", open_inference.MODEL_VERSION)
        if (name, version) != (expected, open_inference.MODEL_VERSION):
            raise HTTPException(
                404,
                f"There is no model {name!r} of version {version!r}. This server has "
                f"{expected!r}, of version {open_inference.MODEL_VERSION!r}.",
            )


def _add_model_hash(response: Response, model: ServedModel) -> Response:
    response.raw_headers.append((_MODEL_HASH_HEADER, model.sha256.encode()))
    return response
