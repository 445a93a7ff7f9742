"""The grammar of tool calls, from a format's `CallSyntax` and the tools' schemas."""

import json
import re
from typing import Any

from archzoo.api.lark import ANY_TEXT, Lark, either, lacking, tags
from archzoo.errors import BadRequest, Unsupported
from archzoo.registry.chat_format import CallSyntax
from archzoo.tokenizer.tools import Schema, Tools, bare_string, resolved, types_of

_MAX_KEYS = 64
"""llguidance keeps the keys that were written as the bits of one integer."""
_RESERVED = ("\x01", "\x02")
"""transformers cannot parse a string in custom quotes that holds these."""
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}


class CallGrammar:
    """Adds the rules of one call's tools to a grammar."""

    def __init__(self, lark: Lark, syntax: CallSyntax, tools: Tools) -> None:
        self._lark, self._syntax, self._tools = lark, syntax, tools
        self._lead, self._middle, self._tail = re.split(r"\$name|\$arguments", syntax.call)
        self._rules: dict[str, str] = {}
        try:
            self._envelope = json.loads(syntax.before + syntax.call.replace("$arguments", "0"))
            """Set if a call is one JSON object, with no tag to tell it from a JSON answer."""
        except ValueError:
            self._envelope = None

    def calls(self, skip: str = "") -> str:
        """One call or several, without the text `skip` with which they begin."""
        lark, syntax, only = self._lark, self._syntax, self._tools.only
        named = lark.rule(either(map(self._named, [only] if only else self._tools.functions)))
        lead = "" if self._envelope else self._lead
        more = ""
        if syntax.between is not None and not only:
            more = f"({lark.literal(syntax.between)} {lark.literal(lead)} {named})*"
        opening = lark.literal((syntax.before + lead).removeprefix(skip))
        return lark.rule(f"{opening} {named} {more} {lark.literal(syntax.after)}")

    def text_or_calls(self) -> str:
        """Any text, but whatever begins as a call must be one."""
        lark = self._lark
        if self._envelope:
            return either([lark.terminal(rf"{ANY_TEXT} & ~/\s*\{{(?s:.*)/"), self.calls()])
        opening = self._syntax.before + self._lead
        first = next(iter(tags(opening)), opening)
        trigger = opening[: opening.find(first) + len(first)]
        text = lark.terminal(f"{ANY_TEXT} & {lacking([first])}")
        return either([text, f"{lark.until(trigger)} {self.calls(trigger)}"])

    def _named(self, name: str) -> str:
        """A call from its name on."""
        lark, function = self._lark, self._tools.functions[name]
        root = {"type": "object", **function["parameters"]}
        fields = _fields(resolved(root, root))
        if fields is not None and "properties" in root and len(fields) == len(root["properties"]):
            root.setdefault("additionalProperties", False)  # a function takes only what it names
        self._rules = {}  # its references mean other schemas than the last tool's
        held = self._tools.required or function.get("strict")
        if self._syntax.argument is None and self._syntax.quote is None and not held:
            root = {"type": "object"}
        if self._envelope:
            (name_key, _), (arguments_key, _) = self._envelope.items()
            properties = {name_key: {"const": name}, arguments_key: _moved(root)}
            whole = {"properties": properties, "required": list(properties)}
            closed = {"type": "object", "additionalProperties": False}
            return lark.json(whole | closed | {"$defs": {"root": _moved(root)}})
        if self._syntax.argument is not None:
            arguments = self._tagged(name, root)
        elif self._syntax.quote is not None:
            arguments = self._quoted(root, root)
        else:
            arguments = lark.json(root)
        middle, tail = lark.literal(self._middle), lark.literal(self._tail)
        return f"{json.dumps(name)} {middle} {arguments} {tail}"

    def _tagged(self, name: str, root: Schema) -> str:
        """Arguments that each stand in tags."""
        assert self._syntax.argument is not None
        lark, own = self._lark, resolved(root, root)
        if (fields := _fields(own)) is None:
            raise Unsupported(
                f"this model writes each argument in tags, so the parameters of {name} must be "
                f"an object of at most {_MAX_KEYS} properties, with no keyword but "
                f"{', '.join(sorted(_OBJECT_KEYS))}"
            )
        before, after, closing = re.split(r"\$key|\$value", self._syntax.argument)
        items = []
        for key, schema in fields.items():
            if resolved(schema, root) == {"type": "boolean"}:  # some models learned Python's
                value = f"/[Tt]rue|[Ff]alse/ {lark.literal(closing)}"
            elif (string := bare_string(schema, root)) is None:
                value = f"{self._json(schema, root)} {lark.literal(closing)}"
            else:
                null = ' | "null"' if "null" in types_of(schema, root) else ""
                value = lark.until(closing, _text(string) + null, [self._tail])
            items.append(f"{lark.literal(before)} {json.dumps(key)} {lark.literal(after)} {value}")
        return self._any_order(items, len(set(own.get("required", ()))), "")

    def _quoted(self, schema: Any, root: Schema) -> str:
        """A value with bare keys and quoted strings. What that cannot express is plain JSON."""
        own = resolved(schema, root)
        if (key := json.dumps(own)) not in self._rules:
            self._rules[key] = name = self._lark.name()  # first, as a schema can hold itself
            self._lark.define(name, self._quoted_body(own, root))
        return self._rules[key]

    def _quoted_body(self, own: Schema, root: Schema) -> str:
        lark, quote = self._lark, self._syntax.quote
        assert quote is not None
        if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list) and own["anyOf"]:
            return either(self._quoted(option, root) for option in own["anyOf"])
        if (string := bare_string(own, root)) is not None:
            inner = f"{_text(string)} & {lacking(_RESERVED)}"
            text = f"{lark.literal(quote)} {lark.until(quote, inner, [self._tail])}"
            return either([text, '"null"']) if "null" in types_of(own, root) else text
        if own.get("type") == "array" and own.keys() == {"type", "items"}:
            item = self._quoted(own["items"], root)
            return f'"[" ({item} ("," {item})*)? "]"'
        if own.get("type") == "object" and (fields := _fields(own)):
            keys = [key if re.fullmatch(r"\w+", key) else json.dumps(key) for key in fields]
            items = [
                f"{json.dumps(key + ':')} {self._quoted(schema, root)}"
                for key, schema in zip(keys, fields.values(), strict=True)
            ]
            members = self._any_order(items, len(set(own.get("required", ()))), '","')
            return f'"{{" {members} "}}"'
        return self._json(own, root)

    def _any_order(self, items: list[str], required: int, separator: str) -> str:
        """Each item at most once, and each of the first `required` exactly once."""
        if not items:
            return ""
        lark = self._lark
        rest, names = lark.name(), [lark.rule(item) for item in items]
        options = [f'"" %if is_ones([0:{required}])' if required else '""']
        for bit, name in enumerate(names):
            options.append(f"{separator} {name} {rest}::set_bit({bit}) %if bit_clear({bit})")
        lark.define(f"{rest}::_", "\n | ".join(options))
        first = either(f"{name} {rest}::{1 << bit:#x}" for bit, name in enumerate(names))
        return lark.rule(first) + ("" if required else "?")

    def _json(self, schema: Any, root: Schema) -> str:
        """A part of a tool's schema, whose references may point anywhere in it."""
        own = _moved(resolved(schema, root))
        refers = '"$ref"' in json.dumps(own)
        return self._lark.json(own | {"$defs": {"root": _moved(root)}} if refers else own)


def _fields(schema: Schema) -> dict[str, Any] | None:
    """An object's properties, the required ones first; None if its schema says more than that."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or not all(
        isinstance(key, str) for key in required
    ):
        raise BadRequest("in a schema, properties must be an object, and required a list of keys")
    fields = dict.fromkeys(required, schema.get("additionalProperties", True)) | properties
    return fields if schema.keys() <= _OBJECT_KEYS and len(fields) <= _MAX_KEYS else None


def _text(string: Schema) -> str:
    """The terminal for a schema from `bare_string`."""
    if "enum" in string:
        return either(json.dumps(value) for value in string["enum"] if isinstance(value, str))
    low, high = string.get("minLength", 0), string.get("maxLength")
    if type(low) is not int or not isinstance(high, int | None):
        raise BadRequest("in a schema, minLength and maxLength must be integers")
    return f"/(?s:.{{{low},{'' if high is None else high}}})/"


def _moved(schema: Any) -> Any:
    """With its references changed for a document that holds the tool's schema at `$defs/root`."""
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
