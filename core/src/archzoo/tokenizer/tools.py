"""Checking `tools` and `tool_choice`, and typing a call's arguments by its tool's schema."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from archzoo.errors import BadRequest, Unsupported

Schema = Mapping[str, Any]
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$schema"}
_MAX_DEPTH = 16


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. A message's `tool_calls` takes it back as it is."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tools:
    """The tools of one call."""

    functions: dict[str, dict[str, Any]]
    """By name, each with its `description` and `parameters`."""
    required: bool
    only: str | None
    """The function that must be called, once."""

    @property
    def held(self) -> bool:
        """Whether calls must follow a grammar."""
        return self.required or any(item.get("strict") for item in self.functions.values())

    def for_template(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": item} for item in self.functions.values()]


def parse_tools(tools: object, choice: object) -> Tools | None:
    """None if the model is to be offered none."""
    if not isinstance(tools, list | tuple | None):
        raise BadRequest(f"tools must be a list, not {tools!r:.80}")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools or ()):
        function = _function(tool, f"tool {index}")
        if functions.setdefault(function["name"], function) is not function:
            raise BadRequest(f"two tools are named {function['name']!r}")
    if choice in (None, "auto", "none"):
        return Tools(functions, False, None) if functions and choice != "none" else None
    if not functions:
        raise BadRequest(f"tool_choice={choice!r:.80} needs tools")
    if choice == "required":
        return Tools(functions, True, None)
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else getattr(named, "__name__", named)
    if not isinstance(name, str) or name not in functions:
        raise BadRequest(
            f"tool_choice must be 'auto', 'none', 'required' or one of the tools "
            f"({', '.join(functions):.200}), not {choice!r:.80}"
        )
    return Tools(functions, True, name)


def _function(tool: object, name: str) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:
            raise BadRequest(
                f"{name} needs type hints and a docstring that describes its Args: {error}"
            ) from None
    elif hasattr(tool, "model_dump"):
        tool = tool.model_dump(exclude_none=True)
    if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
        raise Unsupported(f"{name} has the type {tool['type']!r:.40}; only functions are supported")
    given = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str):
        raise BadRequest(
            f"{name} must be a Python function or {{'type': 'function', 'function': "
            f"{{'name': ..., 'parameters': ...}}}}, not {tool!r:.80}"
        )
    try:
        stated = {key: value for key, value in given.items() if value is not None and key != "type"}
        function: dict[str, Any] = json.loads(json.dumps(stated, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRequest(f"{name} is not JSON: {error}") from None
    if not function["name"] or any(c.isspace() or c in '"\\<>[]{}' for c in function["name"]):
        raise BadRequest(f"the name of {name} cannot be empty or hold spaces, quotes or brackets")
    function.setdefault("description", "")  # templates read both without asking
    parameters = function.setdefault(
        "parameters", {"type": "object", "properties": {}, "additionalProperties": False}
    )
    if (
        not isinstance(parameters, dict)
        or parameters.get("type", "object") != "object"
        or not isinstance(parameters.get("properties", {}), dict)
    ):
        raise BadRequest(f"the parameters of {name} must be the JSON schema of an object")
    return function


def resolved(schema: object, root: Schema) -> dict[str, Any]:
    """Without annotations, and with a `$ref` that stands alone replaced by what it points at."""
    for _ in range(_MAX_DEPTH):
        own = schema if isinstance(schema, dict) else {} if schema is True else {"not": {}}
        own = {k: v for k, v in own.items() if k not in _ANNOTATIONS | {"$defs", "definitions"}}
        if own.keys() != {"$ref"} or not str(own["$ref"]).startswith("#"):
            break
        target: Any = root
        try:
            for step in own["$ref"].split("/")[1:]:
                target = target[step]
        except (KeyError, TypeError):
            break
        schema = target
    return own


def bare_string(schema: object, root: Schema) -> dict[str, Any] | None:
    """The schema of a string that tags hold bare; None if the value is written as JSON.

    It is a string or null, with at most a list of choices or limits on its length.
    """
    own = resolved(schema, root)
    if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
        options = [resolved(option, root) for option in own["anyOf"]]
        if len(others := [option for option in options if option != {"type": "null"}]) == 1:
            own = others[0]
    if own.keys() - {"type"} == {"const"}:
        own["enum"] = [own.pop("const")]
    keys = own.keys() - {"type"}
    plain = keys <= {"minLength", "maxLength"} or (keys == {"enum"} and type(own["enum"]) is list)
    return own if plain and types_of(own, root) - {"null"} == {"string"} else None


def types_of(schema: object, root: Schema, depth: int = 0) -> set[str]:
    """The types that a schema may allow."""
    own, types = resolved(schema, root), set(_TYPES.values())
    if isinstance(stated := own.get("type"), str | list):
        types = {stated} if isinstance(stated, str) else set(map(str, stated))
        types |= {"integer"} if "number" in types else set()
    if isinstance(values := [own["const"]] if "const" in own else own.get("enum"), list):
        types &= {_TYPES[type(value)] for value in values}
    if isinstance(options := own.get("anyOf", own.get("oneOf")), list) and depth < 2:
        types &= set().union(*(types_of(option, root, depth + 1) for option in options))
    return types | {"null"} if isinstance(schema, dict) and schema.get("nullable") else types


def typed(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """Arguments that were written as bare text, as the values that their schemas ask for."""
    root = resolved(parameters, parameters)
    known, other = root.get("properties", {}), root.get("additionalProperties") or True
    return {
        key: _typed(value, known.get(key, other), parameters) if isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _typed(text: str, schema: object, root: Schema) -> Any:
    """Some templates show values as Python prints them, and their models do the same."""
    types, bare = types_of(schema, root), bare_string(schema, root) is not None
    if bare:
        return None if "null" in types and text in ("null", "None") else text
    for read in partial(json.loads, parse_constant=int), ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text.strip()), allow_nan=False))
            if _TYPES[type(value)] in types:
                return value
            if isinstance(value, float) and value.is_integer() and "integer" in types:
                return int(value)
    return text
