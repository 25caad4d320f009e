"""`clozekit serve`"""

import ipaddress
import logging
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from clozekit.errors import ClozekitError
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.optional_imports import import_optional
from clozekit.schemas.options import ServeOptions
from clozekit.tasks.base import Prediction

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger(__name__)

_LOOPBACK_HOSTS = ["localhost", "127.0.0.1", "[::1]"]
_SHUTDOWN_TIMEOUT_SECONDS = 120


def serve(options: ServeOptions) -> None:
    packages = "fastapi 'uvicorn[standard]' prometheus-client"
    uvicorn, *_ = [import_optional(name, "serve", packages) for name in ("uvicorn", "fastapi", "prometheus_client")]
    # The socket is bound before the model loads, so that a port in use is reported immediately.
    with _bind_socket(options.host, options.port) as listener:
        model = load_model(options, options.top_k, options.embed).with_explain(options.explain)
        app = build_model_app(model, options)
        host, port = listener.getsockname()[:2]
        is_loopback, url_host = ipaddress.ip_address(host).is_loopback, f"[{host}]" if ":" in host else host
        if is_loopback or options.allow_host:
            from starlette.middleware.trustedhost import TrustedHostMiddleware

            # Prevents DNS rebinding, with which any web page could read the predictions.
            allowed_hosts = [*_LOOPBACK_HOSTS, url_host, options.host, *options.allow_host]
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
        if not is_loopback:
            log.warning("Anyone who can reach %s can use the model: the server has no authentication or TLS.", url_host)
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
        )
        listener.listen(config.backlog)
        log.info("Serving on http://%s:%d (API documentation at /docs). Press Ctrl-C to stop.", url_host, port)
        uvicorn.Server(config).run([listener])


def build_model_app(model: LoadedModel, options: ServeOptions) -> "FastAPI":
    from clozekit.server.app import ServedModel, build_app
    from clozekit.server.batcher import RequestOptions

    reader, task = model.build_reader(use_default_names=True), model.task

    def predict_rows(rows: Sequence[Any], request: RequestOptions) -> list[Prediction]:
        try:
            prompted_model = model.with_prompt(prompt=request.prompt, prompt_name=request.prompt_name)
            request_model = prompted_model.with_top_k(request.top_k).with_explain(request.explain)
        except ClozekitError as error:
            return [{"error": str(error)}] * len(rows)
        return request_model.predict_rows(reader.parse_independent_rows(rows))

    served_model = ServedModel(
        task_name=str(task.spec.task),
        input_schema=task.get_input_schema(model.columns),
        output_schema=task.output_schema,
        render_expression=task.render_expression,
        example_row=task.build_example_rows(model.columns)[0],
        predict_rows=predict_rows,
        top_k=task.top_k,
        accepts_prompt=task.accepts_prompt,
        is_explainable=task.is_explainable,
        explains=model.explains,
    )
    return build_app(served_model, options)


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ClozekitError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
    return listener
