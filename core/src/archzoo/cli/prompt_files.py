"""Reading a file of prompts: text with one on each line, JSON Lines, or a JSON list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from archzoo.checkpoint.text_files import read_text
from archzoo.errors import BadRequest

MAX_BYTES = 4 << 30
_TABLES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")
_JSON = (".json", ".jsonl", ".ndjson")
_OPENS_JSON = re.compile(
    r"""[\s\ufeff]*(
        (\[\s*)*\{\s*"[^"\n]*"\s*:                          # an object, perhaps in a list
      | \[[\[ \t]*\n                                        # a list, laid out over lines
      | \[[\[ \t]*["'].*[]"{},][ \t]*$                      # a list that starts with a string
      | \[[\[ \t]*\d[\d,\[\] \t]*[,\]][ \t]*$               # a list of token ids
      | \[[ \t]*\[[ \t]*\d[\d, \t]*\][ \t]*,.*[]},][ \t]*$  # a list that starts with one
      | \[[ \t]*\]\s*\Z
    )""",
    re.VERBOSE | re.MULTILINE,
)
"""Text such as `[INST] Hi` or `[1] See above` does not match."""
_SPACE = re.compile(r"[\s\ufeff]*")


def read_values(path: Path, is_json: bool = False) -> list[tuple[str, Any]]:
    """Each row's place, such as "prompts.txt, line 3", and its text or JSON value."""
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        raise BadRequest(f"{path} is a table; save its prompts as text or JSON Lines")
    text = re.sub(r"\r+\n|\r", "\n", read_text(path, MAX_BYTES)).removesuffix("\x1a")
    if "\0" in text:
        raise BadRequest(f"{path} holds zero bytes; save it as UTF-8 text")
    if is_json or suffix in _JSON or _OPENS_JSON.match(text):
        values = _json_values(path, text)
    else:
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        values = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not values:
        raise BadRequest(f"{path} holds no prompts")
    return values


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(v, dict) and "role" in v for v in value[:1])


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _json_values(path: Path, text: str) -> list[tuple[str, Any]]:
    values = list(_json_stream(path, text))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, list) and not is_conversation(whole) and not is_token_ids(whole):
        return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return values


def _json_stream(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """A value may be spread over several lines."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _SPACE.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, start := gap.end())
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"{path}, line {line} is not JSON: {error}") from None
        yield f"{path}, line {line}", value
