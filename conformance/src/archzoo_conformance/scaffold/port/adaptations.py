"""Small edits to a copied model, for the commonest ways in which two families differ."""

from collections.abc import Iterator
from typing import NamedTuple

import regex  # type: ignore[import-untyped]

CONFIG_VALUE = "_config_"
"""Stands for the variable that holds the config, until it is known which that is."""


class Edit(NamedTuple):
    pattern: str
    replacement: str

    def apply(self, source: str) -> str:
        return str(regex.sub(self.pattern, self.replacement, source))


_ARGUMENTS = r"(?:[^()]|(?<nested>\((?:[^()]|(?&nested))*\)))*?"
_VALUE = r"(?:[^(),]|(?<inner>\((?:[^()]|(?&inner))*\)))+"
_PER_HEAD = r"RMSNorm\.per_head\(([\w.]+)\)"


def without(*arguments: str) -> tuple[Edit, ...]:
    """Attention without these, such as a window that the family has no key for."""
    return tuple(edit for name in arguments for edit in _set("Attention", name, None))


def with_window(field: str) -> list[Edit]:
    return _set("Attention", "window", f"{CONFIG_VALUE}.{field}")


def layer_norms() -> list[Edit]:
    return [Edit(r"(?<![.\w])RMSNorm(?=(\.per_head)?\((?![^()]*offset))", "LayerNorm")]


def for_tensors(switches: list[str]) -> Iterator[list[list[Edit]]]:
    """Lists of alternatives, to keep if the tensors then fit better. `switches` may set biases."""
    yield [[Edit(r"\bGatedMLP\(", "MLP(")]]
    yield [[Edit(_PER_HEAD, r"RMSNorm.over_all_heads(\1)")]]
    for layer, argument, words in (
        ("Attention", "bias", "att|qkv"),
        ("Attention", "out_bias", "out|o_"),
        ("(?:Gated)?MLP", "bias", "mlp|ffn"),
        ("LayerNorm", "bias", "norm"),
        ("Head", "bias", "head"),
    ):
        # One example turns several switches on, so they fit equally well and the first is kept.
        named = sorted(switches, key=lambda name: regex.search(words, name) is None)
        biases = ["True", "False", *(f"{CONFIG_VALUE}.{name}" for name in named)]
        yield [_set(layer, argument, value) for value in (None, *biases)]
    yield [_set("Attention", "sinks", "True")]


def _set(layer: str, argument: str, value: str | None) -> list[Edit]:
    """Take the argument out of each call of the layer, and unless None put in the new one."""
    call = rf"(?<![\w.])(?<!class ){layer}\({_ARGUMENTS}"
    edits = [Edit(rf"(?<call>{call}),\s*{argument}={_VALUE}(?=[,)])", r"\g<call>")]
    if value is not None:
        added = rf"\g<call>, {argument}={value}\g<end>"
        edits.append(Edit(rf"(?<call>{call})(?<end>,?\s*\))", added))
    return edits
