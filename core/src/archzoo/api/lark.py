"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from archzoo.engine.sampling import Sampling

ANY_TEXT = "/(?s:.*)/"
_WHITESPACE = r" |\n[ \t]{0,16}"
"""Between the tokens of JSON. With no bound, a model can write whitespace until it is cut off."""
_HEADER = '%llguidance {"no_forcing": true}'
"""Forced text would be tokenized, which fails where it spells a special token."""


class Lark:
    """A grammar under construction. Its methods give expressions for use in rules."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._lines, self._others = [_HEADER], list[dict[str, Any]]()
        self._count = 0

    def finish(self, start: str) -> str:
        main = "\n".join([*self._lines, f"start: {start}"])
        return json.dumps({"grammars": [{"lark_grammar": main}, *self._others]})

    def name(self, kind: str = "rule") -> str:
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, kind: str = "rule") -> str:
        self.define(name := self.name(kind), body)
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def output(self, sampling: Sampling) -> str | None:
        """What the sampling options allow; None if that is anything."""
        from llguidance import regex_to_lark

        if sampling.json_schema is not None:
            return self.json(sampling.json_schema)
        if sampling.regex is not None:
            return self.terminal(f"/{regex_to_lark(sampling.regex, 'd')}/")
        if sampling.choices is not None:
            return self.terminal(either(map(json.dumps, sampling.choices)))
        if sampling.grammar is None:
            return None
        self._others.append({"name": "grammar", "lark_grammar": sampling.grammar})
        return "@grammar"

    def json(self, schema: Mapping[str, Any]) -> str:
        options = schema.get("x-guidance", {})
        if isinstance(options, dict) and options.get("whitespace_flexible") is not False:
            options = {"whitespace_pattern": _WHITESPACE, **options}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def literal(self, markup: str) -> str:
        """A model's markup, with its special tokens as tokens."""
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part)
            for part in self._split(markup)
        )

    def until(self, closing: str, text: str = ANY_TEXT, without: Iterable[str] = ()) -> str:
        """Text that `closing` ends, and which spells out none of the tags in it or in `without`."""
        banned = [tag for markup in (closing, *without) for tag in tags(markup)]
        body = f"({text}) & {lacking(banned or [closing])}"
        first, *rest = self._split(closing)
        if first in self._special:
            return f"{self.terminal(body)} {self.literal(closing)}"
        # In one terminal, as the lexer never goes back to where a closing that failed began.
        return f"{self.terminal(f'({body}) {json.dumps(first)}')} {self.literal(''.join(rest))}"

    def _split(self, markup: str) -> list[str]:
        found = sorted((text for text in self._special if text in markup), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", markup) if found else [markup]
        return [part for part in parts if part]


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def tags(markup: str) -> list[str]:
    """Such as `</think>` and `[TOOL_CALLS]`."""
    return re.findall(r"<[^<>]+>|\[[^\[\]]+\]", markup)


def lacking(texts: Iterable[str]) -> str:
    return f"~({ANY_TEXT} {either(map(json.dumps, texts))} {ANY_TEXT})"
