"""Tensor names as trainers give them: those of an adapter's file, or of a live model."""

import re
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from archzoo.errors import BadRequest
from archzoo.loader.match import is_spare, is_value_head, is_vision
from archzoo.loader.names import settle_names, unwrap

_BASE_LAYER = re.compile(r"\.(base_layer|original_module|modules_to_save\.default)(?=\.|$)")
_TRAINED = ".modules_to_save.default."


class _Name(NamedTuple):
    name: str


def unwrap_peft(name: str) -> str:
    """Without the prefix of a `PeftModel`, and any wrappers around it or inside it."""
    return unwrap(unwrap(name).removeprefix("base_model.model."))


def settle(known: Set[str], names: Iterable[str]) -> dict[str, str]:
    """From the weight map's spelling of each name to the given one.

    A live PEFT model holds each of `modules_to_save` twice. The frozen copy is left out.
    """
    names, bare = list(names), dict[str, _Name]()
    frozen = {name.replace(_TRAINED, ".original_module.") for name in names if _TRAINED in name}
    for name in (name for name in names if name not in frozen):
        first = bare.setdefault(_BASE_LAYER.sub("", unwrap_peft(name)), _Name(name))
        if first.name != name:
            raise BadRequest(f"one weight is given twice: {first.name} and {name}")
    return {settled: given.name for settled, given in settle_names(known, bare).items()}


def is_outside(settled: str, given: str, ignore: Sequence[str]) -> bool:
    """Whether the logits of text do not depend on it, as with a vision tower or a value head."""
    bare = unwrap_peft(given)
    return is_spare(settled, bare, ignore) or is_vision(settled) or is_value_head(bare)
