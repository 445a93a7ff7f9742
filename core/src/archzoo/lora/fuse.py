"""The LoRA factors of a fused weight's parts as one pair, sharded for this TP rank."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import LowRank
from archzoo.layers.parallel.partition import param_shards, whole_shape
from archzoo.loader.bindings import Binding
from archzoo.loader.params import ParamSlice
from archzoo.lora.derived import Layer, inputs_axis
from archzoo.lora.targets import Factors

RANK_MULTIPLE = 16
"""LoRA ranks are padded to a multiple of this, which suits every kernel."""


def fuse_factors(
    module: Layer,
    updates: Mapping[Binding, Factors],
    device: torch.device | str,
    dtype: torch.dtype,
    rank_multiple: int,
) -> LowRank:
    """Each part has its own columns of `up`, and zeros in the others."""
    *experts, outputs, inputs = _shape(module)
    ranks: Counter[int | None] = Counter()
    columns = {}
    for binding in sorted(updates, key=lambda binding: binding.expert is not None):
        start = max(ranks[None], ranks[binding.expert])
        ranks[binding.expert] = start + updates[binding].b.shape[-1]
        columns[binding] = slice(start, ranks[binding.expert])
    rank = max(ranks.values())
    rank += -rank % rank_multiple
    down = torch.zeros((*experts, rank, inputs), device=device, dtype=dtype)
    up = down.new_zeros((*experts, outputs, rank))
    for binding, (a, b, scale, _) in updates.items():
        (down if binding.expert is None else down[binding.expert])[..., columns[binding], :] = a
        binding.spread(b.float() * scale, partial(_only_for, module, up[..., columns[binding]]))
    down = down.T.contiguous() if isinstance(module, Embedding) else down
    place = param_shards(module).get("weight")
    if place is not None and (place.axis == inputs_axis(module) or place.axis < len(experts)):
        down = place.partition.take(down, place.axis)
    return LowRank(down, _own_outputs(module, up))


def fuse_magnitudes(module: Layer, updates: Mapping[Binding, Factors]) -> Tensor | None:
    """DoRA's magnitude for each output, on the CPU; NaN for the parts that have none."""
    magnitudes = {b: f.magnitude for b, f in updates.items() if f.magnitude is not None}
    if not magnitudes:
        return None
    fused = torch.full((*_shape(module)[:-1], 1), torch.nan, dtype=torch.float32, device="cpu")
    for binding, magnitude in magnitudes.items():
        binding.spread(magnitude[:, None], partial(_only_for, module, fused))
    return _own_outputs(module, fused)[..., 0]


def _shape(module: Layer) -> tuple[int, ...]:
    """[experts, if any; outputs; inputs], before sharding."""
    return whole_shape(module, "weight")[:: -1 if isinstance(module, Embedding) else 1]


def _only_for(module: Layer, memory: Tensor, slot: ParamSlice) -> Tensor | None:
    """A stored tensor may fill several modules."""
    return memory if slot.module is module else None


def _own_outputs(module: Layer, tensor: Tensor) -> Tensor:
    place = param_shards(module).get("weight")
    if place is None or place.axis == inputs_axis(module):
        return tensor
    return place.partition.take(tensor, place.axis)
