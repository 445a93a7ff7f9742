"""Reading a file of prompts: text with one on each line, JSON Lines, or a JSON list."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from archzoo.errors import ArchzooError, some

_KEYS = ("prompt", "text", "messages", "prompt_token_ids")
_TABLES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")
_JSON = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SPACE = re.compile(r"[\s\ufeff]*")


class Entry(NamedTuple):
    place: str
    """For messages, such as "prompts.txt, line 3"."""
    prompt: Any
    """A text, token ids or a conversation."""
    id: Any = None


def read_prompts(path: Path, key: str | None) -> list[Entry]:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        raise ArchzooError(f"{path} is a table; save its prompts as text or JSON Lines")
    text = re.sub(r"\r+\n|\r", "\n", _decoded(path)).removesuffix("\x1a")
    if key is not None or suffix in _JSON or _LOOKS_LIKE_JSON.match(text):
        entries = [_entry(place, value, key) for place, value in _json_values(path, text)]
    else:
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        entries = [Entry(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not entries:
        raise ArchzooError(f"{path} holds no prompts")
    return entries


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(v, dict) and "role" in v for v in value[:1])


def _decoded(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArchzooError(f"cannot read {path}: {error.strerror}") from None
    # By the byte-order mark, or else by where the zero bytes lie: it holds for any text.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start + len(codecs.BOM_UTF8) * ("sig" in encoding)) + 1
        raise ArchzooError(f"{path}, line {line} is not {encoding}; save it as UTF-8") from None
    if "\0" in text:
        raise ArchzooError(f"{path} holds zero bytes; save it as UTF-8 text")
    return text


def _json_values(path: Path, text: str) -> list[tuple[str, Any]]:
    values = list(_one_after_another(path, text))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, list) and not is_conversation(whole) and not _is_ids(whole):
        return [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    return values


def _one_after_another(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """A value may be spread over several lines."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _SPACE.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, start := gap.end())
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ArchzooError(f"{path}, line {line} is not JSON: {error}") from None
        yield f"{path}, line {line}", value


def _entry(place: str, value: Any, key: str | None) -> Entry:
    name = None
    if isinstance(value, dict):
        found = [k for k in value if (k == key if key else k.strip().lower() in _KEYS)]
        if len(found) != 1:
            raise ArchzooError(
                f"{place} has the keys {some(value, 12)}; name the prompt's with --prompt-key"
            )
        name, value = value.get("id"), value[found[0]]
    if not (isinstance(value, str) or _is_ids(value) or is_conversation(value)) or value == "":
        raise ArchzooError(
            f"{place}: a prompt is a text, token ids or a list of messages, not {value!r:.60}"
        )
    return Entry(place, value, name)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)
