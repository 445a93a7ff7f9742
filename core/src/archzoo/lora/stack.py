"""Adapters that requests choose between. A layer holds all their factors side by side."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from archzoo.errors import BadCheckpoint, Unsupported, some
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.linear import ColumnLinear, Linear, LowRank, RowLinear
from archzoo.layers.module import has_memory
from archzoo.layers.moe import Router
from archzoo.loader.bindings import Binding
from archzoo.lora.fuse import RANK_MULTIPLE, fuse_factors
from archzoo.lora.peft import AdapterTensors
from archzoo.lora.targets import Factors, Targets
from archzoo.registry.weight_map import WeightMap
from archzoo.tokenizer.tokenizer import Tokenizer


@dataclass(eq=False)
class NamedAdapter:
    id: int
    """Never 0, which is the base model, and never used again."""
    factors: dict[Linear, LowRank]
    """While it is in the stack, they are views of that."""
    text: Tokenizer


def factors_of(
    model: CausalLM, weight_map: WeightMap, tensors: AdapterTensors
) -> dict[Linear, LowRank]:
    """Only a projection's rows can each take another update. Anything else is refused."""
    targets = Targets(model, weight_map, tensors)
    others = [binding.name for binding in targets.replacements]
    others += ["the vocabulary"] * bool(targets.token_rows or tensors.added_rows)
    others += ["DoRA's magnitudes"] * tensors.config.use_dora
    # What comes after the blocks sees only some of a step's rows.
    after = {m for part in (model.norm, model.head) if part is not None for m in part.modules()}
    updates = defaultdict[Linear, dict[Binding, Factors]](dict)
    for binding, factors in () if others else targets.factors().items():
        for module in (slot.module for slot in binding.slots):
            if isinstance(module, ColumnLinear | RowLinear | Router) and module not in after:
                updates[module][binding] = factors
            else:
                others.append(binding.name)
    if others:
        raise Unsupported(
            "adapters that share a batch take plain LoRA on projections and routers, but "
            f"{tensors.name} also changes {some(list(dict.fromkeys(others)))}; use set_adapter"
        )
    fused = {
        module: fuse_factors(module, own, model._device, model._dtype, RANK_MULTIPLE)
        for module, own in updates.items()
        if has_memory(module.weight)  # or another PP stage holds it
    }
    # Other adapters' rows multiply `up` by zero, which would make them NaN.
    if not all(lora.up.isfinite().all() for lora in fused.values()):
        raise BadCheckpoint(f"the adapter {tensors.name} is not finite in {model._dtype}")
    return fused


class AdapterStack:
    def __init__(self) -> None:
        self.named: Mapping[str, NamedAdapter] = {}
        self.held: Set[NamedAdapter] = frozenset()
        """Those whose factors the layers have."""
        self.displaced = False
        """Whether the layers have one adapter for all requests instead."""
        self._layers: dict[Linear, LowRank] = {}

    def hold(self, adapters: Set[NamedAdapter], before_move: Callable[[], None]) -> None:
        """Write in place if the layout stays. If this is interrupted, it can be run again."""
        users = defaultdict[Linear, list[NamedAdapter]](list)
        for adapter in sorted(adapters, key=lambda adapter: adapter.id):
            for module in adapter.factors:
                users[module].append(adapter)
        fresh = _concatenated(users)
        if _layout(fresh) == _layout(self._layers):
            for adapter in self.held - adapters:  # a request that has yet to start may have it
                for module, (down, up, _) in adapter.factors.items():
                    adapter.factors[module] = LowRank(down.clone(), up.clone())
            _point_into(fresh, users)
            for module, lora in fresh.items():
                for old, new in zip(self._layers[module], lora, strict=True):
                    assert old is not None and new is not None
                    old.copy_(new)
        else:
            before_move()
            for module in {*self._layers, *fresh}:
                module.lora = fresh.get(module)
            self._layers = fresh
        _point_into(self._layers, users)
        self.held = adapters


_Users = Mapping[Linear, Sequence[NamedAdapter]]


def _concatenated(users: _Users) -> dict[Linear, LowRank]:
    layers, owners = dict[Linear, LowRank](), dict[object, Tensor]()
    for module, own in users.items():
        downs, ups, _ = zip(*(adapter.factors[module] for adapter in own), strict=True)
        ids = tuple(a.id for a, down in zip(own, downs, strict=True) for _ in range(len(down)))
        if ids not in owners:  # layers that share it share its mask
            owners[ids] = downs[0].new_tensor(ids, dtype=torch.int32)
        layers[module] = LowRank(torch.cat(downs), torch.cat(ups, 1), owners[ids])
    return layers


def _point_into(layers: Mapping[Linear, LowRank], users: _Users) -> None:
    for module, own in users.items():
        down, up, _ = layers[module]
        ranks = [len(adapter.factors[module].down) for adapter in own]
        for adapter, *views in zip(own, down.split(ranks), up.split(ranks, 1), strict=True):
            adapter.factors[module] = LowRank(*views)


def _layout(layers: Mapping[Linear, LowRank]) -> dict[Linear, tuple[int, int]]:
    """Each layer's total rank, and which layers share their `owners`."""
    numbers: dict[int, int] = {}
    return {
        module: (len(lora.down), numbers.setdefault(id(lora.owners), len(numbers)))
        for module, lora in sorted(layers.items(), key=lambda item: id(item[0]))
    }
