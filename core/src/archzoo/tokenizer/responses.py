"""Splitting an answer into content, reasoning and tool calls, by a response template.

transformers' parser raises at a malformed call, and loses the rest of the answer. So one pass only
finds the regions, and each call is then parsed alone. A call that fails stays in the content.

It also ends a call at a closing tag inside an argument. Such a tag's first character is then
replaced by a private-use one, and the call is read again from its start.
"""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]

from archzoo.tokenizer.tools import ToolCall, Tools, typed

_CONTENT, _CALLS = "content", "tool_calls"
REASONING = ("thinking", "reasoning", "reasoning_content")
"""The names that templates give to that field."""
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_UNTYPED = ("xml-inline", "kv-lines")
_JSON_STRING = regex.compile(r'"(?:[^"\\\n]|\\.)*+"')
_PRIVATE_USE = 0x100000


class Parsed(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCall]


class ResponseTemplate:
    """A response template, compiled. A malformed one raises ValueError."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        whole = load_response_template(spec := dict(spec))
        self.spec, self._anchor, self.calls = spec, whole.start_anchor_re, whole.fields.get(_CALLS)
        regions = {
            name: {key: field[key] for key in _DELIMITERS if key in field}
            | {"content_args": {"strip": False}, "transform": "{content}"}
            for name, field in spec["fields"].items()
            if name != _CALLS
        }

        def loaded(fields: Mapping[str, Any]) -> Any:
            return load_response_template({"start_anchor_pattern": r"\A", "fields": dict(fields)})

        self.without_calls = self.with_calls = loaded(regions or {_CONTENT: {}})
        if self.calls is not None and self.calls.open_re is not None:
            field = spec["fields"][_CALLS]
            regions[_CALLS] = {key: field[key] for key in _DELIMITERS[2:] if key in field} | {
                "open_pattern": f"(?P<opening_>{self.calls.open_re.pattern})",
                "content_args": {"strip": False},
                "transform": ["{opening_}", "{content}"],
            }
            self.with_calls, self.one_call = loaded(regions), loaded({_CALLS: field})
        else:
            self.calls = None
        self._thinking = next((whole.fields[n] for n in REASONING if n in whole.fields), None)

    def prefix(self, prompt: str) -> str:
        """What the chat template has already written of the answer, such as `<think>`."""
        start = max((found.end() for found in self._anchor.finditer(prompt)), default=None)
        if start is not None:
            return prompt[start:] if prompt[start:].strip() else ""
        if self._thinking is not None and (opening := self._thinking.open_re) is not None:
            tail = prompt.rstrip()[-32:]
            for at in reversed(range(len(tail))):
                if opening.fullmatch(tail[at:]):
                    return tail[at:]
        return ""

    def ends_in_argument(self, body: str) -> bool:
        """Whether this beginning of a call has opened a string or a value, and not closed it."""
        assert self.calls is not None
        options = self.calls.content_args
        if self.calls.content == "xml-inline":
            tag = regex.compile(options["tag_pattern"], regex.DOTALL)
            end = max((found.end() for found in tag.finditer(body)), default=0)
            begun = tag.search(body + chr(_PRIVATE_USE), end, partial=True)
            return bool(begun and begun[0])
        for opening, closing in options.get("string_delims", ()):
            body = regex.sub(f"(?s){regex.escape(opening)}.*?{regex.escape(closing)}", "", body)
            if opening in body:
                return True
        last_line = body.rpartition("\n")[2]  # no JSON string holds a raw newline
        return self.calls.content == "json" and '"' in _JSON_STRING.sub("", last_line)


class ResponseParser:
    """One answer. Whitespace around its thinking and its calls is dropped."""

    def __init__(self, template: ResponseTemplate, prefix: str, tools: Tools | None) -> None:
        from transformers.utils import chat_parsing

        self._template, self._tools = template, tools
        self._parse = chat_parsing.parse_response
        regions = template.without_calls if tools is None else template.with_calls
        self._new_parser = partial(chat_parsing.ResponseParser, regions)
        self._parser = self._new_parser(prefix=prefix)
        self._replaced: dict[int, str] = {}
        self._fed, self._cursor, self.finished = [prefix], 0, False
        self._hidden: set[str] = set()
        self._content, self._reasoning, self._calls = _Text(), _Text(), list[ToolCall]()
        self._read(self._parser.initial_events)
        self._content.forget()
        self._reasoning.forget()
        self._calls, self._taken = [], 0

    def feed(self, text: str, hidden: Iterable[str] = ()) -> None:
        """`hidden` are the special tokens in it. They can delimit, but are no part of any text."""
        self._hidden.update(hidden)
        if text:
            self._run(text)

    def finish(self, cut: bool) -> None:
        """If the answer was `cut` short, a call that is still open is no call."""
        self.finished = True
        self._run("", cut)
        self._content.end()

    def take(self) -> Parsed:
        """What is new since the last call. A tool call comes once it is whole."""
        calls, self._taken = self._calls[self._taken :], len(self._calls)
        return Parsed(self._content.take(), self._reasoning.take(), calls)

    def whole(self) -> Parsed:
        return Parsed(self._content.whole(), self._reasoning.whole(), list(self._calls))

    def _run(self, text: str, cut: bool = False) -> None:
        while True:
            self._fed.append(text)
            events = self._parser.feed(text) + (self._parser.finalize()[1] if self.finished else [])
            if not (text := self._read(events, cut)):
                return
            self._parser, self._fed, self._cursor = self._new_parser(prefix=""), [], 0

    def _read(self, events: Iterable[Mapping[str, Any]], cut: bool = False) -> str:
        """Gives what must be read again by a new parser, if anything."""
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and (field == _CONTENT or field in REASONING):
                text = self._content if field == _CONTENT else self._reasoning
                text.add(self._shown(event["text"]))
            elif kind == "region_open" and field in REASONING:
                self._reasoning.interrupt()
                self._content.interrupt()
            elif kind == "region_close" and field == _CALLS:
                opening, body = event["value"]
                if again := self._read_calls(opening, body, cut):
                    return again
        return ""

    def _read_calls(self, opening: str, body: str, cut: bool) -> str:
        assert self._template.calls is not None
        fed, closing, region = "".join(self._fed), self._template.calls.close_re, opening + body
        self._fed, self._cursor = [fed], fed.find(region, self._cursor) + len(region)
        closed, rest = closing and closing.match(fed, self._cursor), fed[self._cursor :]
        is_open = self._template.ends_in_argument(body)
        if is_open and rest and ord(rest[0]) < _PRIVATE_USE:
            self._replaced[stand_in := _PRIVATE_USE + ord(rest[0]) % 0x10000] = rest[0]
            return region + chr(stand_in) + rest[1:]
        region += closed[0] if closed else ""
        if (closed or not cut) and not is_open and (calls := self._calls_in(region)):
            self._calls += calls
            self._content.interrupt()
        else:
            self._content.add(self._shown(self._restored(region)))
        return ""

    def _calls_in(self, region: str) -> list[ToolCall]:
        try:
            found = self._parse(region, self._template.one_call, prefix="")[_CALLS]
            items = _flattened(self._restored(found))
            return [self._call(item.get("function", item)) for item in items]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []

    def _call(self, function: Mapping[str, Any]) -> ToolCall:
        assert self._tools is not None and self._template.calls is not None
        name, arguments = function["name"], function.get("arguments", function.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not (name and isinstance(name, str) and isinstance(arguments, dict | None)):
            raise ValueError("not a call")
        if arguments and self._template.calls.content in _UNTYPED:
            arguments = typed(arguments, self._tools.functions.get(name, {}).get("parameters", {}))
        return ToolCall(name, arguments or {})

    def _restored(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._restored(key): self._restored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._restored, value))
        return value.translate(self._replaced) if isinstance(value, str) else value

    def _shown(self, text: str) -> str:
        for spelling in self._hidden:
            text = text.replace(spelling, "")
        return text


class _Text:
    """One field's text. Whitespace is held back until it is known not to end the field."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held, self._interrupted, self._taken = "", False, 0

    def add(self, text: str) -> None:
        if self._interrupted:
            if not (text := text.lstrip()):
                return
            self._held, self._interrupted = (self._held or "\n") if self._pieces else "", False
        if shown := text.rstrip():
            self._pieces.append(self._held + shown)
            self._held = ""
        self._held += text[len(shown) :]

    def interrupt(self) -> None:
        """Markup has come between its text so far and any more."""
        self._interrupted = True

    def forget(self) -> None:
        self._pieces, self._held = [], ""

    def end(self) -> None:
        if not self._interrupted:
            self._pieces.append(self._held)

    def take(self) -> str:
        new, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(new)

    def whole(self) -> str:
        return "".join(self._pieces)


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if type(value) is list else [value]
