"""Who may talk to the server."""

import hmac
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from archzoo_server.settings import is_loopback
from archzoo_server.wire import ApiError


class Guard:
    """Stands before the router, so that no route can be left open by mistake."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if "origin" in headers:  # we serve no page, so this one is another site's
            return ApiError(403, "requests from web pages are refused")
        if self._key is None:
            # A page can reach loopback under a name of its own, by DNS rebinding.
            with suppress(ValueError):
                if is_loopback(urlsplit(f"//{headers.get('host', 'localhost')}").hostname or ""):
                    return None
            return ApiError(403, "without --api-key, the Host must be localhost or its address")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if hmac.compare_digest(key.encode(), self._key.encode()) and scheme.lower() == "bearer":
            return None
        message = "the API key is wrong or missing; send it as `Authorization: Bearer KEY`"
        return ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})
