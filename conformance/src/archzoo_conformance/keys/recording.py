"""Recording which keys of its config a reference reads as it is built and run."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING
from functools import cache
from typing import Any

from transformers import PreTrainedConfig

Reads = dict[str, Any]
"""Each dotted key that was read, with the default that was given for it, or `MISSING`."""

_reads: ContextVar[Reads | None] = ContextVar("reads", default=None)
_MODELLING = "transformers.models.", "transformers.modeling_rope_utils"
_PLUMBING = "transformers.", "huggingface_hub.", "archzoo_conformance.", "copy", "dataclasses"
"""These read keys only to validate, copy, save or generate."""


@contextmanager
def recorded() -> Iterator[Reads]:
    """What is read meanwhile, of any `RecordingDict` and of any config given to `record`."""
    reads: Reads = {}
    token = _reads.set(reads)
    try:
        yield reads
    finally:
        _reads.reset(token)


class RecordingDict(dict[str, Any]):
    prefix = ""

    @classmethod
    def of(cls, config: Mapping[str, Any], prefix: str = "") -> "RecordingDict":
        result = cls(
            (key, cls.of(value, f"{prefix}{key}.") if isinstance(value, dict) else value)
            for key, value in config.items()
        )
        result.prefix = prefix
        return result

    def __getitem__(self, key: str) -> Any:
        _note(f"{self.prefix}{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        _note(f"{self.prefix}{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        _note(f"{self.prefix}{key}", default)
        return super().get(key, default)


def record(parsed: Any, prefix: str = "") -> None:
    """Make a config of transformers', and the configs and dicts in it, record what is read."""
    for name, value in vars(parsed).items():
        if isinstance(value, PreTrainedConfig):
            record(value, f"{prefix}{name}.")
        elif type(value) is dict and not hasattr(PreTrainedConfig, name):
            vars(parsed)[name] = RecordingDict.of(value, f"{prefix}{name}.")
    kind: Any = type(parsed)
    object.__setattr__(parsed, "__class__", _recording_class(kind, prefix))


def stop(parsed: Any) -> None:
    """Give a config its own class again."""
    object.__setattr__(parsed, "__class__", getattr(parsed, "_unrecorded", type(parsed)))


@cache
def _recording_class(base: Any, prefix: str) -> type:
    def read(config: Any, name: str) -> Any:
        if name[0] != "_":
            _note(prefix + base.attribute_map.get(name, name))
        return base.__getattribute__(config, name)

    members = {"__getattribute__": read, "__module__": base.__module__, "_unrecorded": base}
    return type(base.__name__, (base,), members)


def _note(key: str, default: Any = MISSING) -> None:
    """A key that is read with several defaults has none."""
    reader = sys._getframe(2).f_globals.get("__name__", "")
    counts = reader.startswith(_MODELLING) or not reader.startswith(_PLUMBING)
    if counts and (reads := _reads.get()) is not None:
        reads[key] = default if reads.get(key, default) == default else MISSING
