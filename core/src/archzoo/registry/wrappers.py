"""Multimodal wrappers: which language model a config holds, and what the wrapper changes in it.

scripts/wrapper_index.py writes the index, from transformers' classes.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from archzoo.errors import Unsupported
from archzoo.layers.embedding import Head

SECTION = "text_config"
_TIE = "tie_word_embeddings"
_MROPE = "mrope_section", "mrope_interleaved", "interleaved"


class Wrapper(NamedTuple):
    """A multimodal model that is known to run text through its language model alone."""

    name: str
    classes: Sequence[str]
    holds: str
    """The family that runs its language model, unless the config names another."""
    fixed: bool = False
    """It holds no other family, whatever the config says."""
    aliases: Sequence[str] = ()
    """Other names by which configs mean that family."""
    flat: bool = False
    """The language model's keys may lie beside the wrapper's own."""
    within: str | None = None
    """The key that holds another wrapper's config, in which the language model's lies."""
    tied: bool = False
    """Its default for `tie_word_embeddings`."""
    defaults: Mapping[str, Any] = {}
    """For keys that the language model's config leaves out, in place of the family's."""
    overrides: Mapping[str, Any] = {}
    mrope: bool = False
    """Its RoPE has a position for each axis of an image. For text, they are all the same."""
    scales: Sequence[str] = ()
    """The families beside `holds` whose scale, cap or bias on the logits it keeps."""
    towers: Sequence[str] = ()
    """Patterns for the tensors that text does not use."""
    renames: Mapping[str, str] = {}
    """Regular expressions, from the family's tensor names to others that it may store."""
    refusal: str | None = None
    """How it changes the text path, if archzoo cannot follow."""

    def family(self, raw: Mapping[str, Any]) -> str | None:
        """None if the config does not describe a language model."""
        if not isinstance(text := self._inner(raw).get(SECTION), Mapping):
            return self.holds if self.flat else None
        stated = text.get("model_type")
        usual = self.fixed or not isinstance(stated, str) or stated in self.aliases
        return self.holds if usual else stated

    def language_model(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        """The config of the language model alone, under the wrapper's names."""
        inner = self._inner(raw)
        text = inner[SECTION] if isinstance(inner.get(SECTION), Mapping) else inner
        own = {**self.defaults, **text}
        if self.family(raw) == self.holds:
            own |= self.overrides
        if inner.get(_TIE, self.tied):
            own[_TIE] = True
        elif _TIE in inner:
            own.setdefault(_TIE, False)
        for name in ("rope_parameters", "rope_scaling") if self.mrope else ():
            if isinstance(table := own.get(name), Mapping):
                own[name] = {k: v for k, v in table.items() if k not in _MROPE and v != "mrope"}
        return own | {name: raw.get(name) for name in ("model_type", "architectures")}

    def _inner(self, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        inner = raw if self.within is None else raw.get(self.within)
        return inner if isinstance(inner, Mapping) else {}

    def check_head(self, family: str, head: Head) -> None:
        """A wrapper has a head of its own, written for the family that it usually holds."""
        plain = head.scale == 1 and head.soft_cap is None and head.bias is None
        if not plain and family not in (self.holds, *self.scales):
            raise Unsupported(
                f"{family} scales, caps or biases its logits, which the wrapper {self.name} is "
                "not known to do; save the language model alone"
            )


@cache
def entries() -> dict[str, Wrapper]:
    index = json.loads((resources.files(__package__) / "wrapper_index.json").read_bytes())
    return {name: Wrapper(name, **fields) for name, fields in index.items()}


def known(raw: Mapping[str, Any]) -> Wrapper | None:
    model_type = raw.get("model_type")
    return entries().get(model_type) if isinstance(model_type, str) else None


def around(family: str) -> list[str]:
    """The wrappers that usually hold a family, and load as it."""
    return [name for name, w in entries().items() if w.holds == family and w.refusal is None]


def held(raw: Mapping[str, Any], section: str | None = SECTION) -> str | None:
    """The section's `model_type`, or if it states none, the one that transformers assumes."""
    if section == SECTION and (wrapper := known(raw)) is not None:
        return wrapper.family(raw)
    if not isinstance(text := raw.get(section or ""), Mapping):
        return None
    stated = text.get("model_type")
    return stated if isinstance(stated, str) else usually_held(raw.get("model_type"))


def usually_held(wrapper: Any) -> str | None:
    from transformers import CONFIG_MAPPING

    try:
        return str(CONFIG_MAPPING[wrapper]().get_text_config().model_type)
    except Exception:  # an unknown name, or a config class with no defaults
        return None
