"""JSON, server-sent events, ids and errors, in OpenAI's forms."""

import json
import logging
import secrets
import string
import traceback
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from starlette.responses import Response

from archzoo import BadRequest, EngineDead, ToolCall, Unsupported

Json = dict[str, Any]
Events = AsyncGenerator[str, None]
"""A stream. It yields nothing before its request has a token, so an error can still be a status."""

DONE = "data: [DONE]\n\n"
TOO_LONG = "context_length_exceeded"
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_log = logging.getLogger("archzoo.server")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.fields = {"message": message, "type": kind, "param": param, "code": code}

    def response(self) -> Response:
        return json_response({"error": self.fields}, self.status, self.headers)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case BadRequest() | Unsupported():
            too_long = "but max_length is" in str(error) or "but the KV cache holds" in str(error)
            return ApiError(400, str(error), code=TOO_LONG if too_long else None)
        case RecursionError():
            return ApiError(400, "the request is nested too deeply")
        case EngineDead():
            return ApiError(503, str(error))
    # An exception's message may quote a prompt, so only its client gets that.
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed with %s at\n%s", name, frames)
    return ApiError(500, f"{name}: {error}")


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(body), status, headers, "application/json")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """Nine letters and digits, the only form that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def call_arguments(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
