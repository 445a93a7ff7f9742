"""The life of a POST: admitting it, reading it, answering it, and noticing that its client left."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from archzoo_server.metrics import Metrics
from archzoo_server.served import Served
from archzoo_server.settings import MAX_BODY_BYTES, MAX_BODY_SECONDS
from archzoo_server.wire import DONE, ApiError, Events, Json, api_error, dumps, json_response

Handler = Callable[[Served, Json], Awaitable[Json | Events]]
_CLIENT_LEFT = 499
"""As nginx counts it."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class _Ending(NamedTuple):
    status: int
    last: Response | str | None
    """What is yet to be sent: a whole response, or a stream's end."""


class Endpoint:
    """One ASGI app for all the routes that run the model, since they share the queue."""

    def __init__(
        self, served: Served, handlers: dict[str, Handler], metrics: Metrics, max_requests: int
    ) -> None:
        self._served, self._handlers, self._metrics = served, handlers, metrics
        self._max_requests, self._under_way = max_requests, 0
        metrics.under_way.set_function(lambda: self._under_way)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, started = scope["route"].path, time.monotonic()
        self._under_way += 1
        try:
            if self._under_way > self._max_requests:
                message = f"{self._max_requests} requests are under way; try again"
                raise ApiError(429, message, None, "rate_limit_exceeded", {"Retry-After": "1"})
            body = await _read(Request(scope, receive))
            answering = asyncio.create_task(self._answer(route, body, started, send))
            status, last = await _unless_disconnected(answering, receive)
        except ClientDisconnect:
            status, last = _CLIENT_LEFT, None
        except Exception as error:
            refusal = api_error(error)
            status, last = refusal.status, refusal.response()
        finally:
            self._under_way -= 1
        self._metrics.requests.labels(route, status).inc()
        if status == 200:
            self._metrics.duration.labels(route).observe(time.monotonic() - started)
        # Only now, so that a client that has its answer also has a place for its next request.
        if isinstance(last, Response):
            await last(scope, receive, send)
        elif last is not None:
            await send({"type": "http.response.body", "body": last.encode()})

    async def _answer(self, route: str, body: Json, started: float, send: Send) -> _Ending:
        answer = await self._handlers[route](self._served, body)
        if isinstance(answer, dict):
            return _Ending(200, json_response(answer))
        async with aclosing(answer):
            first = await anext(answer)
            self._metrics.first_token.labels(route).observe(time.monotonic() - started)
            return await _stream(first, answer, send)


async def _read(request: Request) -> Json:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
        body: Any = json.loads(data, parse_constant=_no_constant)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive in {MAX_BODY_SECONDS} seconds") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return body


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


async def _unless_disconnected(answering: asyncio.Task[_Ending], receive: Receive) -> _Ending:
    """After the body, the only message is the disconnect."""
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        answering.cancel()
    await asyncio.wait([answering])
    if answering.cancelled():
        raise ClientDisconnect
    return answering.result()


async def _stream(first: str, rest: Events, send: Send) -> _Ending:
    """Once the headers have gone, an error can only be the last event."""
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await send({"type": "http.response.body", "body": first.encode(), "more_body": True})
    try:
        async for event in rest:
            if event is DONE:  # a client may stop reading at it
                return _Ending(200, DONE)
            await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
    except Exception as error:
        failure = api_error(error)
        return _Ending(failure.status, f"data: {dumps({'error': failure.fields})}\n\n")
    return _Ending(200, "")
