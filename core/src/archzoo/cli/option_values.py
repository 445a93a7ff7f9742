"""Reading the options whose text is more than a value: schemas, grammars and template options."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from archzoo.errors import BadRequest

_CONSTANTS = {"True": True, "False": False, "None": None}


def structure(
    json_schema: str | None, regex: str | None, choices: Sequence[str] | None, grammar: Path | None
) -> dict[str, Any]:
    """The sampling options for structured output."""
    from archzoo.checkpoint.text_files import parse_object, read_text

    schema = None
    if json_schema is not None and json_schema.lstrip().startswith("{"):
        schema = parse_object(json_schema, "--json-schema")
    elif json_schema is not None:
        schema = parse_object(read_text(Path(json_schema)), json_schema)
    lark = None if grammar is None else read_text(grammar).replace("\r\n", "\n")
    return {"json_schema": schema, "regex": regex, "choices": choices or None, "grammar": lark}


def template_options(pairs: Sequence[str] | None) -> dict[str, Any]:
    """Each is KEY=VALUE. A value is JSON, Python's True, False or None, or else text."""
    options = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not (equals and key.isidentifier()):
            raise BadRequest(f"--template-option takes KEY=VALUE, not {pair!r:.80}")
        try:
            options[key] = json.loads(text)
        except (ValueError, RecursionError):
            options[key] = _CONSTANTS.get(text, text)
    return options
