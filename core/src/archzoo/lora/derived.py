"""Tensors that depend on both an adapter and the base weights.

Each step writes its own tensor in place from the weight before it, so that CUDA graphs stay valid
when the base is updated, and returns the weight for the next step. `index` is one expert of a
stack, or everything.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Weight
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear, LowRank
from archzoo.layers.parallel.partition import gather_shards, param_shards, take_shard

Layer = Linear | Embedding
Index = int | slice
Step = Callable[[Weight, Index], Weight]
_CHUNK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class Replace:
    """The adapter brings some rows, such as one part of a fused weight. The rest are the base's."""

    memory: Tensor
    from_base: Tensor
    """A bool for each row."""

    def __call__(self, weight: Weight, index: Index) -> Weight:
        if self.from_base.any():
            own, mask = self.memory[index], self.from_base[index].to(self.memory.device)
            mask = mask.view(*mask.shape, *[1] * (own.ndim - mask.ndim))
            torch.where(mask, dense(weight[index], own.dtype), own, out=own)
        return self.memory


@dataclass(frozen=True, eq=False)
class AppendTokens:
    """An embedding table with more rows. TP ranks partition it anew."""

    memory: Tensor
    rows: Tensor
    before: nn.Module
    after: nn.Module

    def __call__(self, weight: Weight, index: Index) -> Weight:
        table = gather_shards(self.before, dense(weight, self.memory.dtype))
        self.memory.copy_(take_shard(self.after, torch.cat([table, self.rows.to(table)])))
        return self.memory


@dataclass(frozen=True, eq=False)
class SetTokens:
    """An embedding table in which some rows are the adapter's."""

    memory: Tensor
    ids: Tensor
    rows: Tensor

    def __call__(self, weight: Weight, index: Index) -> Weight:
        self.memory.copy_(dense(weight, self.memory.dtype))[self.ids] = self.rows
        return self.memory


@dataclass(frozen=True, eq=False)
class Merge:
    """The weight plus the LoRA update, for layers whose kernels cannot apply it on the side."""

    memory: Tensor
    module: Layer
    lora: LowRank
    magnitude: Tensor | None

    def __call__(self, weight: Weight, index: Index) -> Weight:
        all_experts = self.memory.ndim == 3 and isinstance(index, slice)
        indices: list[Index] = list(range(len(self.memory))) if all_experts else [index]
        for i in indices:
            base = dense(weight[i], torch.float32).float()
            merged = torch.addmm(base, self.lora.up[i].to(base), self.lora.down[i].to(base))
            if self.magnitude is not None:
                squares = merged.square().sum(1)
                merged *= _dora_scale(self.module, self.magnitude[i], squares)[:, None]
            self.memory[i] = merged
        return self.memory


@dataclass(frozen=True, eq=False)
class ScaleDora:
    """DoRA's magnitude over the norm of the updated weight, for each output."""

    scale: Tensor
    module: Layer
    lora: LowRank
    magnitude: Tensor

    def __call__(self, weight: Weight, index: Index) -> Weight:
        left, right = stored_factors(self.module, self.lora)
        squares, rows = torch.zeros_like(self.scale), held_rows(self.module)
        for start in range(0, rows, _CHUNK_ROWS):
            chunk = slice(start, min(start + _CHUNK_ROWS, rows))
            base = dense(weight[chunk], torch.float32).float()
            merged = torch.addmm(base, left[chunk].float(), right.float()).square_()
            if isinstance(self.module, Embedding):
                squares += merged.sum(0)
            else:
                squares[chunk] = merged.sum(1)
        self.scale.copy_(_dora_scale(self.module, self.magnitude, squares))
        return weight


def stored_factors(module: Layer, lora: LowRank) -> tuple[Tensor, Tensor]:
    """Two matrices whose product has the layout of the module's weight."""
    return (lora.down, lora.up.T) if isinstance(module, Embedding) else (lora.up, lora.down)


def inputs_axis(module: Layer) -> int:
    """The axis of its weight that a layer sums over. An embedding's input is a one-hot token."""
    return 0 if isinstance(module, Embedding) else len(module.weight.shape) - 1


def held_rows(module: Layer) -> int:
    """The rows of a matrix on this TP rank, without a vocabulary's padding."""
    place = param_shards(module).get("weight")
    if place is None or place.axis != 0:
        return module.weight.shape[0]
    return sum(len(span.whole) for span in place.partition.spans)


def _dora_scale(module: Layer, magnitude: Tensor, squares: Tensor) -> Tensor:
    """A magnitude of NaN marks an output that the adapter leaves alone."""
    place = param_shards(module).get("weight")
    if place is not None and place.axis == inputs_axis(module):
        squares = place.partition.group.all_reduce(squares)
    magnitude = magnitude.to(squares.device)
    scale = torch.where(squares > 0, magnitude / squares.sqrt(), 0)
    return scale.masked_fill_(magnitude.isnan(), 1)
