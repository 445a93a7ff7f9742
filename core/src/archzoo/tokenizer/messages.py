"""Checking a conversation, and bringing transformers' and OpenAI's message forms into one.

A parsed message is a dict without the fields that were None. Its `content` is a string or `Parts`;
a tool's result may be any JSON value, and a message of tool calls may have no content.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from types import SimpleNamespace
from typing import Any

from archzoo.errors import BadRequest, Unsupported
from archzoo.tokenizer.tools import ToolCall

Message = dict[str, Any]
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The types of content part that hold text, and the key that holds it."""
_MEDIA = ("image", "audio", "video", "file", "document")


class Parts(list[dict[str, Any]]):
    """Content parts, as opposed to a tool's result that happens to be a list."""


def is_message(value: object) -> bool:
    """True for a mapping, and for an object with a role, such as the `openai` client returns."""
    return isinstance(value, Mapping) or hasattr(value, "role")


def parse_conversation(given: object, name: str) -> list[Message]:
    """A checked copy. `name` says in an error which conversation is meant."""
    if not isinstance(given, list | tuple) or not given or not all(map(is_message, given)):
        raise BadRequest(
            f"{name} must be a list of messages such as "
            f"{{'role': 'user', 'content': 'Hello'}}, not {given!r:.80}"
        )
    return [_message(item, f"message {index} of {name}") for index, item in enumerate(given)]


def _message(given: object, name: str) -> Message:
    fields = _fields(given, name)
    message = {key: value for key, value in fields.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise BadRequest(f"{name} needs a role, such as 'user' or 'assistant', not {role!r:.40}")
    for key in message:
        if key.removesuffix("s") in _MEDIA and message[key] != []:
            raise _media_error(key, name)
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise BadRequest(f"the tool_calls of {name} must be a list, not {calls!r:.80}")
    if not calls and "function_call" in message:  # OpenAI's older form of one call
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if calls:
        message["tool_calls"] = [_tool_call(call, f"a tool call in {name}") for call in calls]
    if isinstance(content, str):
        return message
    if role == "tool" and "content" in fields and not _holds_parts(content):
        return message | {"content": _json_value(content, name)}
    if isinstance(content, list | tuple):
        return message | {"content": Parts(_part(part, name) for part in content) or ""}
    if content is None and calls:
        return message
    if content is None and role == "assistant":
        return message | {"content": message.get("refusal", "")}
    raise BadRequest(
        f"the content of {name} must be a string or a list of parts, not {content!r:.80}"
    )


def _tool_call(given: object, name: str) -> dict[str, Any]:
    """Arguments become a dict; a string that is no JSON object stays as it is."""
    call = _fields(given, name)
    if isinstance(given, ToolCall):
        call = {"type": "function", "function": call}
    function = call
    if call.get("function") is not None:
        function = call["function"] = _fields(call["function"], name)
    if not isinstance(function.get("name"), str):
        raise BadRequest(f"{name} must name a function, as in {{'function': {{'name': ...}}}}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments)
        except (ValueError, RecursionError):
            parsed = None
        function["arguments"] = parsed if isinstance(parsed, dict) else arguments
    else:
        function["arguments"] = _json_value(arguments, name)
    return call


def _part(given: object, name: str) -> dict[str, Any]:
    part = {"text": given} if isinstance(given, str) else _fields(given, f"a part of {name}")
    kind = str(part.get("type") or next(iter(part), ""))
    if _is_media(kind):
        raise _media_error(kind, name)
    if kind not in _TEXT_KEYS:
        return part | {"type": kind}
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise BadRequest(f"a {kind} part of {name} must hold a string, not {text!r:.80}")
    return {"type": "text", "text": text}


def _holds_parts(result: object) -> bool:
    """Whether a tool's result is a list of content parts, and not data with a `type` of its own."""

    def is_part(item: object) -> bool:
        fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
        kind = str(fields.get("type"))
        if kind == "file":
            return "file" in fields
        return _TEXT_KEYS[kind] in fields if kind in _TEXT_KEYS else _is_media(kind)

    return isinstance(result, list | tuple) and bool(result) and all(map(is_part, result))


def _is_media(kind: str) -> bool:
    return any(word in _MEDIA for word in kind.split("_"))


def _media_error(kind: str, name: str) -> Unsupported:
    return Unsupported(f"{name} has {kind!r:.40} content, but archzoo takes only text; remove it")


def _fields(value: Any, name: str) -> dict[str, Any]:
    """A new dict of a mapping's, a pydantic model's or a dataclass's fields."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return dict(value.model_dump())
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    raise BadRequest(f"{name} must be a dict, a pydantic model or a dataclass, not {value!r:.80}")


def _json_value(value: object, name: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=lambda item: _fields(item, name)))
    except (BadRequest, TypeError, ValueError, RecursionError):
        raise BadRequest(f"{name} holds {value!r:.60}, which is not JSON; pass a string") from None
