"""How an axis is partitioned among the TP ranks, and how a parameter is sharded along it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from archzoo.distributed.group import Group
from archzoo.errors import ArchzooError
from archzoo.kernels.specs import cdiv
from archzoo.layers.module import parameter


class Part(NamedTuple):
    """A segment of an axis, in equal pieces. With fewer pieces than ranks, they are replicated."""

    size: int
    pieces: int
    length: int
    """Of each piece. Where the pieces reach past `size`, the rest is padding."""


class Span(NamedTuple):
    """The range of one part that this rank holds."""

    whole: range
    start: int
    """Its offset in the rank's shard."""
    first: bool
    """Whether no earlier rank holds it too."""


@dataclass(frozen=True)
class Partition:
    """An axis of one or more parts, such as [q | k | v]. A rank holds one piece of each."""

    group: Group
    parts: tuple[Part, ...]

    @classmethod
    def padded(cls, group: Group, size: int) -> "Partition":
        """For any size, as for a vocabulary. Pieces are multiples of 8, to keep matmuls aligned."""
        return cls(group, (Part(size, group.size, cdiv(size, 8 * group.size) * 8),))

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @cached_property
    def length(self) -> int:
        """What one rank holds, padding included."""
        return sum(part.length for part in self.parts)

    @cached_property
    def spans(self) -> list[Span]:
        """One for each part."""
        spans, at, local = [], 0, 0
        for size, pieces, length in self.parts:
            piece, copy = divmod(self.group.rank, self.group.size // pieces)
            held = range(at, at := at + size)[piece * length : (piece + 1) * length]
            spans.append(Span(held, local, copy == 0))
            local += length
        return spans

    @cached_property
    def half(self) -> "Partition":
        """The partition of a gated activation's output: the first half of the parts."""
        return Partition(self.group, self.parts[: len(self.parts) // 2])

    def take(self, tensor: Tensor, axis: int = -1) -> Tensor:
        """A contiguous copy of this rank's shard, padded with zeros."""
        shape = list(tensor.shape)
        shape[axis] = self.length
        local = tensor.new_zeros(shape)
        for held, start, _ in self.spans:
            local.narrow(axis, start, len(held)).copy_(tensor.narrow(axis, held.start, len(held)))
        return local

    def join(self, local: Tensor, axis: int = -1) -> Tensor:
        """All-gather the shards into the whole tensor. All ranks must call it."""
        gathered, runs = self.group.all_gather(local), []
        for (size, pieces, length), span in zip(self.parts, self.spans, strict=True):
            for piece, other in enumerate(gathered[:: self.group.size // pieces]):
                held = len(range(size)[piece * length : (piece + 1) * length])
                runs.append(other.narrow(axis, span.start, held))
        return torch.cat(runs, axis)


class Shuffled(Partition):
    """For act-order: the axis is put in `order` before it is partitioned. It equals no other."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, partition: Partition, order: Tensor) -> None:
        super().__init__(partition.group, partition.parts)
        [(held, _, _)] = self.spans
        self.order, self._local_order = order, order[held.start : held.stop]

    def take(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.index_select(axis, self._local_order.to(tensor.device))

    def join(self, local: Tensor, axis: int = -1) -> Tensor:
        return super().join(local, axis).index_select(axis, self.order.argsort())


class ParamShard(NamedTuple):
    """How a parameter is sharded."""

    partition: Partition
    axis: int


def param_shards(module: nn.Module) -> dict[str, ParamShard]:
    """A module's own sharded parameters, by name. Do not change the result in place."""
    found: dict[str, ParamShard] = vars(module).get("_param_shards", {})
    return found


def whole_shape(module: nn.Module, name: str) -> tuple[int, ...]:
    """A parameter's unsharded shape."""
    shape = list(getattr(module, name).shape)
    if (shard := param_shards(module).get(name)) is not None:
        shape[shard.axis] = shard.partition.size
    return tuple(shape)


def take_shard(module: nn.Module, tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor that is sharded like the module's weight."""
    shard = param_shards(module).get("weight")
    return tensor if shard is None else shard.partition.take(tensor, shard.axis)


def gather_shards(module: nn.Module, tensor: Tensor) -> Tensor:
    """The reverse of `take_shard`. All ranks must call it."""
    if (shard := param_shards(module).get("weight")) is None:
        return tensor
    if tensor.is_meta:
        return tensor.new_empty(whole_shape(module, "weight"))
    return shard.partition.join(tensor, shard.axis)


def uneven(count: int, what: str, ranks: int) -> str | None:
    """For a layer's `_uneven`: what that many ranks cannot split evenly, or None."""
    return f"{count} {what}" if count % ranks else None


class Sharder:
    """The argument of a layer's `_shard`. Child layers that it leaves alone shard themselves."""

    def __init__(self, group: Group, quant_group: int = 1) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.quant_group = quant_group
        """A quantised matrix stays packed if each rank has a multiple of this many inputs."""
        self.done: set[nn.Module] = set()
        self._shards: dict[tuple[Tensor, ParamShard], nn.Parameter] = {}

    def partition(self, *parts: int | tuple[int, int]) -> Partition:
        """Each part is a size, or a size and a number of pieces that divides the ranks."""
        pairs = [(part, self.size) if isinstance(part, int) else part for part in parts]
        for size, pieces in pairs:
            if size % pieces or self.size % pieces:
                raise ArchzooError(f"{self.size} TP ranks cannot split {size} into {pieces} pieces")
        return Partition(
            self.group, tuple(Part(size, count, size // count) for size, count in pairs)
        )

    def parameter(self, module: nn.Module, name: str, partition: Partition, axis: int = 0) -> None:
        """Replace a parameter, if there is one, by this rank's shard. Tied weights stay tied.

        `partition` may have several parts only on the first axis, or on the outputs of a stack.
        The uses of a looped layer each ask for its projections, which are sharded once.
        """
        if (full := getattr(module, name)) is None or name in param_shards(module):
            return
        shard, shape = ParamShard(partition, axis % full.ndim), list(full.shape)
        assert shape[axis] == partition.size, (
            f"{name} is {shape}, but its partition is for {partition.size}"
        )
        shape[axis] = partition.length
        setattr(module, name, self._shards.setdefault((full, shard), parameter(*shape)))
        vars(module)["_param_shards"] = param_shards(module) | {name: shard}

    def replicate(self, *modules: nn.Module | None) -> None:
        """Leave these modules unsharded: every rank holds and runs all of them."""
        for module in modules:
            self.done.update(() if module is None else module.modules())
