"""Adapters that requests choose between. A layer holds all their factors side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from archzoo.errors import Unsupported, some
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.linear import ColumnLinear, Linear, LowRank, RowLinear
from archzoo.layers.module import has_memory
from archzoo.layers.moe import Router
from archzoo.loader.bindings import Binding
from archzoo.lora.adapter import Adapter
from archzoo.lora.fuse import RANK_MULTIPLE, fuse_factors
from archzoo.lora.peft import AdapterTensors
from archzoo.lora.targets import Factors, Targets
from archzoo.registry.weight_map import WeightMap
from archzoo.tokenizer.tokenizer import Tokenizer


@dataclass(eq=False)
class NamedAdapter:
    """It stays in the stack for as long as a name or a request refers to it."""

    id: int
    """Never 0, which is the base model, and never used again."""
    factors: dict[nn.Module, LowRank]
    """By module of the base model. Once stacked, they are views of the stack."""
    text: Tokenizer


def factors_of(
    base: CausalLM, weight_map: WeightMap, tensors: AdapterTensors
) -> dict[nn.Module, LowRank]:
    """Only a projection's rows can each take another update. Anything else is refused."""
    targets = Targets(base, weight_map, tensors)
    others = [binding.name for binding in targets.replacements]
    others += ["the vocabulary"] * bool(targets.token_rows or tensors.added_rows)
    others += ["DoRA's magnitudes"] * tensors.config.use_dora
    updates = defaultdict[Linear, dict[Binding, Factors]](dict)
    for binding, factors in () if others else targets.factors().items():
        for slot in binding.slots:
            if isinstance(slot.module, ColumnLinear | RowLinear | Router):
                updates[slot.module][binding] = factors
            else:
                others.append(binding.name)
    if others:
        raise Unsupported(
            "adapters that share a batch take plain LoRA on projections and routers, but "
            f"{tensors.name} also changes {some(list(dict.fromkeys(others)))}; use set_adapter"
        )
    return {
        module: fuse_factors(module, own, base._device, base._dtype, RANK_MULTIPLE)
        for module, own in updates.items()
        if has_memory(module.weight)  # or another PP stage holds it
    }


def stack(adapters: Sequence[NamedAdapter], current: Adapter) -> Adapter:
    """If the new stack has the layout of the `current` one, that is overwritten and returned."""
    users = defaultdict[nn.Module, list[NamedAdapter]](list)
    for adapter in adapters:
        for module in adapter.factors:
            users[module].append(adapter)
    stacked, owners = dict[nn.Module, LowRank](), dict[object, Tensor]()
    for module, own in users.items():
        downs, ups, _ = zip(*(adapter.factors[module] for adapter in own), strict=True)
        ids = tuple(a.id for a, down in zip(own, downs, strict=True) for _ in range(len(down)))
        if ids not in owners:  # layers that share it share its mask
            owners[ids] = downs[0].new_tensor(ids, dtype=torch.int32)
        stacked[module] = LowRank(torch.cat(downs), torch.cat(ups, 1), owners[ids])
    result = Adapter({(module, "lora"): lora for module, lora in stacked.items()}, {})
    if _layout(result) == _layout(current):
        for attribute, lora in result.attributes.items():
            for old, new in zip(current.attributes[attribute], lora, strict=True):
                old.copy_(new)
        result = current
    for module, own in users.items():
        down, up, _ = result.attributes[module, "lora"]
        ranks = [len(adapter.factors[module].down) for adapter in own]
        for adapter, *views in zip(own, down.split(ranks), up.split(ranks, 1), strict=True):
            adapter.factors[module] = LowRank(*views)
    return result


def _layout(adapter: Adapter) -> dict[object, tuple[int, int]]:
    """Each layer's total rank, and which layers share their `owners`."""
    numbers: dict[int, int] = {}
    return {
        attribute: (len(lora.down), numbers.setdefault(id(lora.owners), len(numbers)))
        for attribute, lora in adapter.attributes.items()
    }
