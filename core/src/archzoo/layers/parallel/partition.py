"""How the ranks of a tensor-parallel group share out an axis, and the parameters that have it."""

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
    """A stretch of an axis, in equal pieces. With fewer pieces than ranks, neighbours share one."""

    size: int
    pieces: int
    length: int
    """Of each piece. Where the pieces reach past `size`, the rest is padding."""


class Span(NamedTuple):
    """A run that this rank holds."""

    whole: range
    start: int
    """Where it begins in the rank's own memory."""
    first: bool
    """Whether no earlier rank holds it too."""


@dataclass(frozen=True)
class Partition:
    """A rank holds one piece of each part, side by side."""

    group: Group
    parts: tuple[Part, ...]

    @classmethod
    def padded(cls, group: Group, size: int) -> "Partition":
        """For any size. Pieces are multiples of 8, which keeps a product's rows aligned."""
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
        spans, at, own = [], 0, 0
        for size, pieces, length in self.parts:
            piece, copy = divmod(self.group.rank, self.group.size // pieces)
            held = range(at, at := at + size)[piece * length : (piece + 1) * length]
            spans.append(Span(held, own, copy == 0))
            own += length
        return spans

    @cached_property
    def half(self) -> "Partition":
        """What is left after a gate, which takes the first half of the parts to the second."""
        return Partition(self.group, self.parts[: len(self.parts) // 2])

    def take(self, tensor: Tensor, axis: int = -1) -> Tensor:
        """A contiguous copy of this rank's share, padded with zeros."""
        shape = list(tensor.shape)
        shape[axis] = self.length
        own = tensor.new_zeros(shape)
        for held, start, _ in self.spans:
            own.narrow(axis, start, len(held)).copy_(tensor.narrow(axis, held.start, len(held)))
        return own

    def join(self, own: Tensor, axis: int = -1) -> Tensor:
        """The whole tensor, from every rank's share. All ranks must call it."""
        every, runs = self.group.all_gather(own), []
        for (size, pieces, length), span in zip(self.parts, self.spans, strict=True):
            for piece, other in enumerate(every[:: self.group.size // pieces]):
                held = len(range(size)[piece * length : (piece + 1) * length])
                runs.append(other.narrow(axis, span.start, held))
        return torch.cat(runs, axis)


class Shuffled(Partition):
    """The axis is put in `order` before it is cut. It is equal to no other cut."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, cut: Partition, order: Tensor) -> None:
        super().__init__(cut.group, cut.parts)
        [(held, _, _)] = self.spans
        self.order, self._own = order, order[held.start : held.stop]

    def take(self, tensor: Tensor, axis: int = -1) -> Tensor:
        return tensor.index_select(axis, self._own.to(tensor.device))

    def join(self, own: Tensor, axis: int = -1) -> Tensor:
        return super().join(own, axis).index_select(axis, self.order.argsort())


class ParamShard(NamedTuple):
    """Where a parameter is cut."""

    cut: Partition
    axis: int


def places(module: nn.Module) -> dict[str, ParamShard]:
    """Those of a module's own parameters that are cut. Do not change it in place."""
    found: dict[str, ParamShard] = vars(module).get("_places", {})
    return found


def whole_shape(module: nn.Module, name: str) -> tuple[int, ...]:
    """A parameter's shape before it was cut."""
    shape = list(getattr(module, name).shape)
    if (place := places(module).get(name)) is not None:
        shape[place.axis] = place.cut.size
    return tuple(shape)


def share(module: nn.Module, tensor: Tensor) -> Tensor:
    """This rank's share of a tensor that is cut as the module's weight is."""
    place = places(module).get("weight")
    return tensor if place is None else place.cut.take(tensor, place.axis)


def whole(module: nn.Module, tensor: Tensor) -> Tensor:
    """The reverse of `share`. All ranks must call it."""
    if (place := places(module).get("weight")) is None:
        return tensor
    if tensor.is_meta:
        return tensor.new_empty(whole_shape(module, "weight"))
    return place.cut.join(tensor, place.axis)


def uneven(count: int, what: str, ranks: int) -> str | None:
    """For a layer's `_uneven`: why that many ranks cannot share something, if they cannot."""
    return f"{count} {what}" if count % ranks else None


class Split:
    """What a layer's `_shard` works with. Child layers that it leaves alone split themselves."""

    def __init__(self, group: Group, granule: int = 1) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.granule = granule
        """A quantised matrix stays packed if each rank has a multiple of this many inputs."""
        self.settled: set[nn.Module] = set()
        self._shares: dict[tuple[Tensor, ParamShard], nn.Parameter] = {}

    def cut(self, *parts: int | tuple[int, int]) -> Partition:
        """Each part is a size, or a size and a number of pieces that divides the ranks."""
        pairs = [(part, self.size) if isinstance(part, int) else part for part in parts]
        for size, pieces in pairs:
            if size % pieces or self.size % pieces:
                raise ArchzooError(f"{self.size} ranks cannot share {size} in {pieces} pieces")
        return Partition(
            self.group, tuple(Part(size, count, size // count) for size, count in pairs)
        )

    def parameter(self, module: nn.Module, name: str, cut: Partition, axis: int = 0) -> None:
        """Leave the rank its share of a parameter, if there is one. What was tied stays tied.

        Only along the first axis, or the outputs of a stack, may `cut` have several parts.
        """
        if (uncut := getattr(module, name)) is None:
            return
        place, shape = ParamShard(cut, axis % uncut.ndim), list(uncut.shape)
        assert shape[axis] == cut.size, f"{name} is {shape}, but its cut is for {cut.size}"
        shape[axis] = cut.length
        setattr(module, name, self._shares.setdefault((uncut, place), parameter(*shape)))
        vars(module)["_places"] = places(module) | {name: place}

    def whole(self, *modules: nn.Module | None) -> None:
        """Every rank holds and runs all of these."""
        for module in modules:
            self.settled.update(() if module is None else module.modules())
