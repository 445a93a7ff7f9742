"""Reading a checkpoint's text and JSON within size limits, and diagnosing unreadable files."""

import json
import re
from pathlib import Path
from typing import Any

from archzoo.errors import BadCheckpoint, warn

MAX_SETTINGS, MAX_TABLE, MAX_DEPTH = 16 << 20, 256 << 20, 32
_TABLES = (".index.json", "tokenizer.json", "tekken.json", "vocab.json", "merges.txt")
_SIGNATURES = {
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`",
    rb"/annex/objects/": "is a git-annex pointer; run `git annex get`",
    rb"(\.\.[/\\])+blobs[/\\]|XSym\n|IntxLNK": (
        "is a link that was copied as a file; copy the folder again, following links (`cp -rL`)"
    ),
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page; download the file itself",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ": "is compressed; unpack it first",
    rb"\0{64}": "starts with zeros, as an unfinished download does; fetch it again",
    rb"\Z": "is empty or cut short; fetch it again",
}
"""By its first bytes, what a file is that was meant to be something else, and the remedy."""


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, less any byte order mark. Otherwise it raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def read_text(path: Path, limit: int | None = None) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark."""
    limit = limit or (MAX_TABLE if path.name.endswith(_TABLES) else MAX_SETTINGS)
    try:
        if (size := path.stat().st_size) > limit:
            raise BadCheckpoint(f"{path} has {size:,} bytes; the limit is {limit:,}")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise BadCheckpoint(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        damage = diagnose(path) or f"is not UTF-8 (in line {line}); save it as UTF-8"
        raise BadCheckpoint(f"{path} {damage}") from None
    # A template may start with anything at all.
    if not text.startswith("{") and path.suffix == ".json" and (found := diagnose(path)):
        raise BadCheckpoint(f"{path} {found}")
    return text


def parse_object(text: str, where: object) -> dict[str, Any]:
    """A JSON object. As in transformers, the last of two equal keys wins."""

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        if len(last) < len(pairs):
            for key in dict.fromkeys(key for key, value in pairs if value != last[key]):
                warn(f"{where} gives {key!r:.80} twice; taking the last, {last[key]!r:.80}")
        return last

    too_deep = f"{where} is nested more than {MAX_DEPTH} deep"
    try:
        value = json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise BadCheckpoint(f"{where} is not valid JSON: {error}, near {near!r}") from None
    except ValueError as error:
        raise BadCheckpoint(f"{where} is not valid JSON: {error}") from None
    except RecursionError:
        raise BadCheckpoint(too_deep) from None
    if not isinstance(value, dict):
        raise BadCheckpoint(f"{where} must hold a JSON object, not {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for at in level for item in (at.values() if isinstance(at, dict) else at))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise BadCheckpoint(too_deep)
    return value


def diagnose(path: Path) -> str | None:
    """The rest of a sentence about an unreadable file, if its first bytes explain why."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        return f"cannot be opened: {error.strerror}"
    return next((damage for magic, damage in _SIGNATURES.items() if re.match(magic, start)), None)
