"""Putting an adapter on a loaded model. The base weights are set aside, never written."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from archzoo.errors import ArchzooError, some, warn
from archzoo.kernels.reference.elementwise import dense
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear, LowRank
from archzoo.layers.module import has_memory, own_weights, set_weight
from archzoo.layers.parallel.partition import (
    ParamShard,
    Partition,
    places,
    share,
    whole,
    whole_shape,
)
from archzoo.loader.bindings import Binding, bind
from archzoo.loader.match import is_spare
from archzoo.loader.names import settle_names
from archzoo.loader.params import ParamSlice, plain_memory
from archzoo.loader.quantised import size_of
from archzoo.lora.peft import AdapterFiles, Factors, Stack
from archzoo.registry.reader import StoredTensor
from archzoo.registry.weight_map import WeightMap

_BY_TOKEN = "embed.weight", "head.weight", "head.bias"
_RANK_STEP = 16
"""Ranks are padded to a multiple of this, which suits every kernel."""


class Changes:
    """The attributes that an adapter has set, with what they were."""

    def __init__(self) -> None:
        self._others: dict[tuple[nn.Module, str], Any] = {}

    def __contains__(self, place: tuple[nn.Module, str]) -> bool:
        return place in self._others

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        self._others.setdefault((module, name), getattr(module, name))
        (set_weight if name in own_weights(module) else setattr)(module, name, value)

    def flip(self) -> None:
        """Take the changes back, or make them again."""
        others, self._others = self._others, {}
        for (module, name), value in others.items():
            self.set(module, name, value)


def adapt(model: CausalLM, weight_map: WeightMap, files: AdapterFiles, changes: Changes) -> None:
    """After an error, `changes.flip()` restores the model."""
    known = {b.name: b for ways in bind(model, weight_map) for way in ways[::-1] for b in way}
    named: dict[str, Factors | Stack | StoredTensor] = {**files.factors, **files.stacks}
    named |= {name: tensor._replace(name=name) for name, tensor in files.whole.items()}
    settled = {name: own.name for name, own in settle_names(known.keys(), named).items()}
    unknown = {name: own for name, own in settled.items() if name not in known}
    if stray := [
        own for name, own in unknown.items() if not is_spare(name, own, weight_map.ignore)
    ]:
        raise ArchzooError(f"the adapter does not fit this model, which has no {some(stray)}")
    bound = {own: known[name] for name, own in settled.items() if name in known}
    if not bound and not files.extra_rows:
        raise ArchzooError(f"the adapter {files.source.name} has no weights for this model")
    fitter = _Fitter(model, changes)
    fitter.replace({bound[name]: t for name, t in files.whole.items() if name in bound}, files)
    updates = {bound[name]: f for name, f in files.factors.items() if name in bound}
    for name in files.stacks.keys() & bound.keys():
        updates |= _by_expert(bound[name], files.stacks[name], files)
    used = {factors.a.name for factors in updates.values()}
    saved = {a.name for name in files.stacks.keys() & bound for a, _ in files.stacks[name].pairs}
    if saved - used:
        raise ArchzooError(f"the adapter's target_parameters do not explain {some(saved - used)}")
    fitter.add(updates)


def _by_expert(binding: Binding, stack: Stack, files: AdapterFiles) -> dict[Binding, Factors]:
    if len(shape := binding.shape()) != 3:
        raise ArchzooError(
            f"target_parameters: {stack.name} is no stack of experts here; merge it with PEFT"
        )
    each = files.by_expert(stack, shape, binding.transposed)
    return {replace(binding, expert=expert): factors for expert, factors in enumerate(each)}


class _Fitter:
    def __init__(self, model: CausalLM, changes: Changes) -> None:
        self._model, self._changes = model, changes

    def replace(self, tensors: Mapping[Binding, StoredTensor], files: AdapterFiles) -> None:
        model, changes = self._model, self._changes
        embed, head, vocab = model.embed, model.head, model.head.outputs
        for binding, tensor in tensors.items():
            slot = binding.slots[0]
            if slot.name in _BY_TOKEN and tensor.shape[1:] == binding.shape()[1:]:
                self._resize(slot.module, slot.attribute, tensor.shape)
            if tensor.shape != binding.shape():
                raise _misfit(tensor, binding.shape())
            self._own(binding)
            binding.load(_finite(tensor))
        for side, rows in files.extra_rows.items():
            module = embed if side == "input" else head
            if rows.shape[1:] != (head.inputs,):
                raise _misfit(rows, (*rows.shape[:1], head.inputs))
            added, table = _finite(rows), whole(module, dense(module.weight, model._dtype))
            table = torch.cat([table, added.to(table)])
            self._resize(module, "weight", table.shape).copy_(share(module, table))
        if head.tied:
            self._settle_tie(tensors, files)
        sizes = {embed._vocab, *(whole_shape(head, name)[0] for name in own_weights(head))}
        if len(sizes) > 1 or 0 in sizes or (sizes != {vocab} and list(head.buffers())):
            raise ArchzooError(
                f"the adapter changes the vocabulary of {vocab} tokens, but this model's embedding "
                f"and head would not agree on it ({some(sorted(sizes))})"
            )
        changes.set(head, "outputs", sizes.pop())

    def add(self, updates: Mapping[Binding, Factors]) -> None:
        by_module: dict[nn.Module, dict[Binding, Factors]] = defaultdict(dict)
        merged: dict[nn.Module, int] = {}
        for binding, factors in updates.items():
            a, b = _checked(binding, factors)
            if binding.expert is None:
                for slot in binding.slots:
                    by_module[slot.module][binding] = factors
            else:
                self._merge(binding, _finite(a), _finite(b), factors.scale)
                merged |= {slot.module: slot.weight.nbytes for slot in binding.slots}
        for module, own in by_module.items():
            self._changes.set(module, "lora", self._matrices(module, own))
        if merged:
            size = size_of(sum(merged.values()))
            warn(f"the adapter is merged into a copy of the experts, which takes {size}")

    def _merge(self, binding: Binding, a: Tensor, b: Tensor, scale: float) -> None:
        self._own(binding)
        for _, place, own, _ in binding.pieces():
            base, (rows, columns) = own.to_out_in(own.export()).float(), place or (slice(None),) * 2
            update = b[rows].to(base) @ a[:, columns].to(base)
            own.spread(base.add_(update, alpha=scale), plain_memory)

    def _matrices(self, module: nn.Module, updates: Mapping[Binding, Factors]) -> LowRank:
        """Each part of a fused weight has its own columns of `up`, and zeros in the others."""
        assert isinstance(module, Linear | Embedding)
        table = isinstance(module, Embedding)
        outputs, inputs = whole_shape(module, "weight")[:: -1 if table else 1]
        rank = sum(factors.a.shape[0] for factors in updates.values())
        rank += -rank % _RANK_STEP
        down, up = (self._new(module, shape).zero_() for shape in ((rank, inputs), (outputs, rank)))
        start = 0
        for binding, (_, a, b, scale) in updates.items():
            own = slice(start, start := start + a.shape[0])
            down[own] = _finite(a)

            def columns(slot: ParamSlice, own: slice = own) -> Tensor | None:
                return up[:, own] if slot.module is module else None

            binding.spread(_finite(b).float() * scale, columns)
        down, place = down.T.contiguous() if table else down, places(module).get("weight")
        if table or (place is not None and place.axis == 1):
            return LowRank(share(module, down), up)
        return LowRank(down, share(module, up))

    def _settle_tie(self, tensors: Mapping[Binding, StoredTensor], files: AdapterFiles) -> None:
        """PEFT trains a copy of each of `modules_to_save`; any other saved table stays tied."""
        embed, head, settings = self._model.embed, self._model.head, files.settings
        changed = [module for module in (embed, head) if (module, "weight") in self._changes]
        tables = [b.stored.name for b in tensors if b.slots[0].name in _BY_TOKEN[:2]]
        copies = tuple(settings.modules_to_save or ()) * (not settings.ensure_weight_tying)
        if len(changed) == 1 and not any(name.endswith(copies) for name in tables):
            other = head if changed[0] is embed else embed
            self._recut(other, "weight", whole_shape(changed[0], "weight")[0])
            self._changes.set(other, "weight", changed[0].weight)
        elif changed:
            self._changes.set(head, "tied", False)

    def _own(self, binding: Binding) -> None:
        """Give the binding's parameters memory that may be written."""
        for slot in binding.slots:
            if (slot.module, slot.attribute) not in self._changes:
                copy = dense(slot.weight, self._model._dtype).clone()
                self._changes.set(slot.module, slot.attribute, copy)

    def _resize(self, module: nn.Module, name: str, shape: Sequence[int]) -> Tensor:
        """New memory for a parameter that has a row for each token."""
        memory = self._new(module, (self._recut(module, name, shape[0]), *shape[1:]))
        self._changes.set(module, name, memory)
        return memory

    def _recut(self, module: nn.Module, name: str, vocab: int) -> int:
        """Share out another vocabulary, and give the rows that this rank holds."""
        if (place := places(module).get(name)) is None:
            return vocab
        cut = Partition.padded(place.cut.group, vocab)
        self._changes.set(module, "_places", places(module) | {name: ParamShard(cut, 0)})
        return cut.length

    def _new(self, module: nn.Module, shape: Sequence[int]) -> Tensor:
        device = self._model._device if has_memory(own_weights(module)["weight"]) else "meta"
        return torch.empty(shape, device=device, dtype=self._model._dtype)


def _checked(binding: Binding, factors: Factors) -> tuple[StoredTensor, StoredTensor]:
    module, shape, (name, a, b, _) = binding.slots[0].module, binding.shape(), factors
    whole_stack = binding.slots[0].stack is not None and binding.expert is None
    if not isinstance(module, Linear | Embedding) or whole_stack or binding.stored.transform:
        raise ArchzooError(f"{name} cannot take a LoRA update in this model; merge it with PEFT")
    outputs, inputs = shape[::-1] if binding.transposed != isinstance(module, Embedding) else shape
    for tensor, wanted in (a, (a.shape[0], inputs)), (b, (outputs, a.shape[0])):
        if tensor.shape != wanted:
            raise _misfit(tensor, wanted)
    return a, b


def _finite(tensor: StoredTensor) -> Tensor:
    values = tensor.read()
    if not values.isfinite().all():
        raise ArchzooError(f"the adapter's {tensor.name} has values that are not finite")
    return values


def _misfit(tensor: StoredTensor, wanted: tuple[int, ...]) -> ArchzooError:
    return ArchzooError(
        f"the adapter does not fit this model: {tensor.name} is {list(tensor.shape)} "
        f"but should be {list(wanted)}"
    )
