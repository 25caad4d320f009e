"""The routes: /predict, /health, /metrics, the OpenAPI documentation and a demo page."""

import json
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from clozekit.schemas.option_groups import ServerLimitOptions
from clozekit.schemas.predictions import InputSchema, OutputSchema
from clozekit.server.batcher import Batcher, PredictFunction, QueueFullError, RequestOptions
from clozekit.server.middleware import PredictMiddleware, ServerMetrics
from clozekit.server.pages import render_demo_page, render_docs_page
from clozekit.server.request_schemas import build_request_schema, build_response_schema, format_validation_errors


class ServedModel(NamedTuple):
    """The server's interface to a model."""

    task_name: str
    input_schema: type[InputSchema]
    output_schema: type[OutputSchema]
    render_expression: str
    example_row: dict[str, Any]
    predict_rows: PredictFunction
    top_k: int | None  # applies to a request that has none
    accepts_prompt: bool
    is_explainable: bool
    explains: bool  # applies to a request that has no `explain`


# Clients that are generated from the OpenAPI document use these two class names.
class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    task: str
    queue_rows: int


_ERROR_DESCRIPTIONS = {
    400: "The body cannot be decoded, or the Host header is not allowed.",
    413: "The body is too large.",
    422: "An input is invalid or too long. The response contains no predictions.",
    429: "The queue is full. Try again after Retry-After seconds.",
}


def build_app(model: ServedModel, limits: ServerLimitOptions) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(
        title="clozekit",
        summary=f"A model for {model.task_name}.",
        version=version("clozekit"),
        docs_url=None,
        redoc_url=None,
    )
    metrics = ServerMetrics()
    batcher = Batcher(model.predict_rows, limits.max_queue, metrics.batch_size.observe)
    metrics.queue_size.set_function(lambda: batcher.pending_row_count)
    app.add_middleware(PredictMiddleware, max_body_bytes=limits.max_body_bytes, metrics=metrics)
    max_rows = min(limits.max_rows, limits.max_queue)
    request_schema = build_request_schema(model.input_schema, model.example_row, max_rows, model.accepts_prompt)

    @app.exception_handler(RequestValidationError)
    def handle_invalid_body(request: Request, error: RequestValidationError) -> Response:
        """Replace FastAPI's handler, which echoes the input and fails if JSON cannot represent it."""
        if isinstance(error.body, bytes):
            detail = "The body must be JSON. Send the header Content-Type: application/json."
        else:
            valid_body = json.dumps({"inputs": [model.example_row]}, ensure_ascii=False)
            detail = f"{format_validation_errors(error.errors())} A valid body is {valid_body}"
        return _build_response({"detail": detail}, 422)

    async def predict(body: Any) -> Response:
        """Return a prediction for one input, or for each input of a list, in order."""
        inputs = body.inputs if isinstance(body.inputs, list) else [body.inputs]
        rows = [row if isinstance(row, str) else row.model_dump(exclude_none=True) for row in inputs]
        options = RequestOptions(**body.model_dump(exclude={"inputs"}))
        if options.explain is None:
            options = options._replace(explain=model.explains)
        if options.explain and len(rows) > limits.max_explain_rows:
            cause = f"has {len(rows):,} inputs, and the limit with explain is {limits.max_explain_rows:,}"
            return _build_response({"detail": f"The request {cause}. Send fewer."}, 422)
        lengths = [max(1, _count_characters([row, options.prompt])) for row in rows]
        if (max_length := max(lengths)) > limits.max_text_length:
            cause = f"has {max_length:,} characters, and the limit is {limits.max_text_length:,}"
            return _build_response({"detail": f"input {lengths.index(max_length) + 1} {cause}. Shorten it."}, 422)
        located_rows = [(f"input {index}", row) for index, row in enumerate(rows, 1)]
        try:
            predictions = await batcher.submit_rows(located_rows, sum(lengths), options)
        except QueueFullError:
            return _build_response({"detail": _ERROR_DESCRIPTIONS[429]}, 429, {"Retry-After": "1"})
        errors = [prediction["error"] for prediction in predictions if "error" in prediction]
        return _build_response({"detail": errors[0]}, 422) if errors else _build_response({"results": predictions})

    predict.__annotations__["body"] = request_schema
    app.post(
        "/predict",
        response_model=build_response_schema(model.output_schema, model.is_explainable),
        responses={status: {"model": Problem, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()},
        max_body_size=limits.max_body_bytes,
    )(predict)

    @app.get("/health", name="health")  # `name` determines the OpenAPI operation id
    async def get_health() -> Health:
        """The model is loaded before the server accepts connections, so any response means that it is ready."""
        return Health(status="ok", task=model.task_name, queue_rows=batcher.pending_row_count)

    @app.get("/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus' text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def get_demo_page() -> HTMLResponse:
        return render_demo_page(
            model.task_name,
            model.input_schema,
            model.example_row,
            model.render_expression,
            model.top_k,
            model.explains if model.is_explainable else None,
        )

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page(request: Request) -> HTMLResponse:
        return render_docs_page(app.openapi(), str(request.base_url))

    return app


def _count_characters(value: Any) -> int:
    """Return the total length of the strings in a JSON value, excluding keys."""
    if isinstance(value, dict | list):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _build_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    body = json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(body, status, headers, "application/json")
