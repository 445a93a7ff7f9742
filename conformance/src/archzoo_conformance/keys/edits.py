"""Reading and editing a config by dotted keys."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]
"""A config.json."""
Changes = dict[str, Any]
"""New values for dotted keys."""
DELETED = object()
"""As a new value, it removes the key."""


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def edited(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    result = dict(config)
    for path, value in changes.items():
        key, _, rest = path.partition(".")
        if not rest and value is DELETED:
            result.pop(key, None)
        elif not rest:
            result[key] = value
        elif value is not DELETED or result.get(key):
            result[key] = edited(result.get(key) or {}, {rest: value})
    return result


def last_name(key: str) -> str:
    return key.rpartition(".")[2]


def describe(changes: Mapping[str, Any]) -> str:
    return ", ".join(
        f"no {key}" if value is DELETED else f"{key}={_short(value)}"
        for key, value in changes.items()
    )


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 48 else f"{text[:48].rpartition(', ')[0]}, ...{text[-1]}"
