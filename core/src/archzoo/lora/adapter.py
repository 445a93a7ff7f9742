"""An adapter that is ready to run, and the base weights that stay beneath it."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from torch import nn

from archzoo.kernels.specs import Weight
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.module import has_memory, own_weights, set_weight
from archzoo.loader.bindings import Binding
from archzoo.lora.derived import Index, Step

Attribute = tuple[nn.Module, str]
"""A module of the base model, and the name of one of its attributes."""


class Adapter(NamedTuple):
    """Plain data: making one changes nothing in the model."""

    attributes: dict[Attribute, Any]
    """What differs from the base model: LoRA factors, replaced weights, the vocabulary's size."""
    steps: dict[Attribute, list[Step]]
    """For each base weight, how to recompute what the adapter derives from it."""

    def depends_on(self, weights: Iterable[Attribute]) -> bool:
        """Whether it replaces one of these base weights, or derives a tensor from one."""
        return any(weight in self.attributes or weight in self.steps for weight in weights)

    def refresh(
        self, weights: Iterable[Attribute] | None = None, index: Index = slice(None)
    ) -> None:
        """Follow a change to these base weights; by default, to all. All TP ranks must call it."""
        for module, name in self.steps if weights is None else weights:
            weight: Weight = getattr(module, name)
            if has_memory(weight):
                for step in self.steps.get((module, name), ()):
                    weight = step(weight, index)


class AdaptedModel:
    """The model that runs, and a second module tree that always holds the base weights.

    They share every tensor that the adapter does not replace.
    """

    def __init__(self, running: CausalLM) -> None:
        self.running, self.base = running, shallow_copy(running)
        self.adapter = Adapter({}, {})
        self._running = dict(zip(self.base.modules(), running.modules(), strict=True))

    @property
    def tables(self) -> list[Attribute]:
        return [(self.base.embed, "weight"), (self.base.head, "weight")]

    def activate(self, adapter: Adapter) -> None:
        """Make the running model the base with this adapter, in place of the one before."""
        for module, name in {*self.tables, *self.adapter.attributes, *adapter.attributes}:
            value: Any = adapter.attributes.get((module, name), getattr(module, name, None))
            assign = set_weight if name in own_weights(module) else setattr
            assign(self._running[module], name, value)
        self.running.head.tied = self.running.head.weight is self.running.embed.weight
        self.adapter = adapter

    def refresh(self, written: Iterable[Binding]) -> None:
        """Bring the adapter up to date with these base weights. Ties are the caller's to follow."""
        indices: dict[Attribute, set[int | None]] = {}
        for binding in written if self.adapter.steps else ():
            for own in (piece.binding for piece in binding.pieces()):
                for slot in own.slots:
                    indices.setdefault((slot.module, slot.attribute), set()).add(own.expert)
        for weight in self.adapter.steps:  # in an order that is the same on every rank
            experts = indices.get(weight, set())
            if None in experts:
                self.adapter.refresh([weight])
            else:
                for expert in sorted(e for e in experts if e is not None):
                    self.adapter.refresh([weight], expert)


def shallow_copy(root: CausalLM) -> CausalLM:
    """New modules around the same tensors."""
    copies = {module: copy.copy(module) for module in root.modules()}
    for module, new in copies.items():
        new._parameters = dict(module._parameters)
        new._modules = {
            name: None if child is None else copies[child]
            for name, child in module._modules.items()
        }
    return cast(CausalLM, copies[root])
