"""The routes."""

import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from archzoo import EngineDead, Model
from archzoo_server import chat, completions, embeddings, responses
from archzoo_server.endpoint import Endpoint, Handler
from archzoo_server.guard import Guard
from archzoo_server.metrics import Metrics
from archzoo_server.served import Served
from archzoo_server.settings import Settings
from archzoo_server.wire import ApiError, api_error, json_response

_HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": chat.handle,
    "/v1/completions": completions.handle,
    "/v1/embeddings": embeddings.handle,
    "/v1/responses": responses.handle,
}


def create_app(model: Model, settings: Settings) -> ASGIApp:
    served, metrics = Served(model, settings.name, settings.adapters), Metrics(model)
    endpoint = Endpoint(served, _HANDLERS, metrics, settings.max_requests)
    entry = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "archzoo",
        "max_model_len": model.max_length,
    }

    async def list_models(_: Request) -> Response:
        return json_response(
            {"object": "list", "data": [{"id": name} | entry for name in served.adapters]}
        )

    async def get_model(request: Request) -> Response:
        served.check_name(name := request.path_params["name"])
        return json_response({"id": name} | entry)

    # These two wait for the step under way. Starlette runs plain functions in threads.
    def health(_: Request) -> Response:
        try:
            model.stats()
        except EngineDead:
            raise ApiError(503, "the model has ended") from None
        return json_response({"status": "ok"})

    def get_metrics(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path in _HANDLERS),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/health", health),
        Route("/metrics", get_metrics),
    ]
    errors = HTTPException, ApiError, EngineDead
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response))
    app.router.redirect_slashes = False
    return Guard(app, settings.api_key)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return api_error(error).response()
