"""Reading and editing a config by dotted keys, and the values that are worth trying."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from archzoo import testing
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

DELETED = object()
_NO_MATHS = re.compile(
    r"drop|init|cache|loss|jitter|^summary_|^output_router|token_id$|^(model_type|architectures)$"
)
_ACTIVATIONS = "silu", "gelu", "gelu_new", "relu"


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        elif not _NO_MATHS.search(key):
            yield prefix + key, value


def edited(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(config)
    for path, value in changes.items():
        key, _, rest = path.partition(".")
        if rest:
            result[key] = edited(result.get(key) or {}, {rest: value})
        elif value is DELETED:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def reference_fields(tiny: TinyCheckpoint) -> dict[str, dataclasses.Field[Any]]:
    """The keys that transformers declares for this family in particular."""
    if tiny.native is None:
        return {}
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    fields = dataclasses.fields(tiny.native)
    return {f.name: f for f in fields if f.name not in common and not _NO_MATHS.search(f.name)}


def spelling(tiny: TinyCheckpoint, field: str) -> str | None:
    """The key under which the config states one of the plugin's fields, if it does."""
    stated = dict(leaves(tiny.config))
    names = testing.spellings(tiny.architecture).get(field, ())
    return next((name for name in names if name in stated), None)


def alternatives(tiny: TinyCheckpoint) -> dict[str, list[Any]]:
    """Other values for the keys of the config and of the reference, the most telling first."""
    current = dict(leaves(tiny.config))
    aliases = testing.spellings(tiny.architecture).values()
    stated = {name for names in aliases if current.keys() & set(names) for name in names}
    for name, field in reference_fields(tiny).items():
        if name not in stated and name not in current:
            value = getattr(tiny.native, name, None)
            unset = value is None and "float" in str(field.type)
            current[name] = 4.0 if unset else value
    found = {key: _others(key.rpartition(".")[2], value) for key, value in current.items()}
    return {key: values for key, values in found.items() if values}


def _others(key: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [0.05, 1e-3] if "eps" in key else [value / 2] if value else []
    if key.endswith(("sliding_window", "window_size")):
        # Not 1, for which the cache of transformers 5 keeps every key.
        return [size for size in (5, 2, 16, 17) if size != value]
    if value in _ACTIVATIONS or (isinstance(value, str) and "act" in key):
        return [name for name in ("relu", *_ACTIVATIONS[:3]) if name != value]
    return []
