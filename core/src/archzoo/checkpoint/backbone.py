"""Checkpoints saved without a head, as embedding models are."""

from collections.abc import Mapping
from typing import Any

from archzoo.checkpoint.bindings import Ways
from archzoo.checkpoint.names import settle_names
from archzoo.layers.causal_lm import CausalLM
from archzoo.quant.stored import Held


def drop_absent_head(
    model: CausalLM,
    config: Mapping[str, Any],
    rules: list[Ways],
    tensors: Mapping[str, Held],
) -> list[Ways]:
    """The rules left to match. A head may be absent only if the config names a bare backbone."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if not name.endswith("Model") or name.endswith("HeadModel"):
        return rules
    head = [ways for ways in rules if ways[0][0].slots[0].name.startswith("head.")]
    held = settle_names({b.name for ways in rules for way in ways for b in way}, tensors)
    stored = any(b.name in held for ways in head for way in ways for b in way)
    if stored or (model.head.tied and model.head.bias is None):
        return rules
    # Tied, it takes no memory. Nothing that needs it is allowed to run.
    model._headless = model.head.tied = True
    model.head.weight, model.head.bias = model.embed.weight, None
    return [ways for ways in rules if not any(ways is other for other in head)]
