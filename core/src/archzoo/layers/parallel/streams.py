"""Stream values under TP. Each has the unsharded shape, and communicates only when it must."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.distributed.group import Group
from archzoo.kernels.specs import Add, Norm
from archzoo.layers.parallel.partition import Partition
from archzoo.layers.stream import Step, Stream, Sum


class Sliced(Stream):
    """A column-parallel output: each rank has some of the columns. Resolving it all-gathers."""

    def __init__(self, step: Step, shard: Tensor, partition: Partition) -> None:
        super().__init__(step, (len(shard), partition.size))
        self.shard = shard
        self.partition = partition

    def __mul__(self, other: "Stream | Tensor | float") -> Stream:
        if isinstance(other, int | float):
            return sliced(self, self.shard * other, self.partition)
        if other.shape == self.shape:
            factor = (
                local_columns(other, self.partition)
                if isinstance(other, Stream)
                else self.partition.take(other)
            )
            return sliced(self, self.shard * factor, self.partition)
        if other.shape == (self.shape[0], 1):
            column = other.tensor() if isinstance(other, Stream) else other
            return sliced(self, self.shard * column, self.partition)
        return super().__mul__(other)

    __rmul__ = __mul__

    def concat(self, *others: Stream) -> Stream:
        every = [x for x in (self, *others) if isinstance(x, Sliced)]
        if len(every) <= len(others):
            return super().concat(*others)
        parts = tuple(part for x in every for part in x.partition.parts)
        shard = torch.cat([x.shard for x in every], 1)
        return Sliced(self._step, shard, Partition(self.partition.group, parts))

    def _pieces(self, widths: tuple[int, ...]) -> list[Stream]:
        group, parts = self.partition.group, self.partition.parts
        edges = list(accumulate((part.size for part in parts), initial=0))
        cuts = list(accumulate(widths, initial=0))
        if not set(cuts) <= set(edges):
            return super()._pieces(widths)
        pieces = [Partition(group, parts[a:b]) for a, b in pairwise(map(edges.index, cuts))]
        shards = self.shard.split([piece.length for piece in pieces], 1)
        return [sliced(self, shard, piece) for shard, piece in zip(shards, pieces, strict=True)]

    def _resolve(self) -> Tensor:
        return self.partition.join(self.shard)


def local_columns(x: Stream, partition: Partition | None) -> Tensor:
    """This rank's columns of a stream. This is free if the stream is already so partitioned."""
    if partition is None:
        return x.tensor()
    if isinstance(x, Sliced) and x.partition == partition:
        return x.shard
    return partition.take(x.tensor())


def sliced(x: Stream, shard: Tensor, partition: Partition | None) -> Stream:
    """As `x.like`, for this rank's columns."""
    if partition is None:
        return x.like(shard)
    return Sliced(x._step, shard.to(x._step.dtype).contiguous(), partition)


class Term(NamedTuple):
    """This rank's partial sum of a row-parallel projection. `run` behaves as `Backend.out_proj`."""

    run: Callable[[Add | None], Tensor]
    scale: float = 1.0


class Partial(Stream):
    """`base` plus the sum of `terms` over all ranks. However many terms, it is one all-reduce."""

    def __init__(
        self,
        step: Step,
        shape: tuple[int, ...],
        group: Group,
        terms: list[Term],
        base: Stream | None = None,
    ) -> None:
        super().__init__(step, shape)
        self.group = group
        self.terms = terms
        self.base = base

    def __add__(self, other: "Stream | Tensor | float") -> Stream:
        if self._value is None and isinstance(other, Stream) and other.shape == self.shape:
            return self._added_to(other)
        return super().__add__(other)

    def __mul__(self, other: "Stream | Tensor | float") -> Stream:
        if self._value is not None or not isinstance(other, int | float):
            return super().__mul__(other)
        terms = [Term(run, scale * other) for run, scale in self.terms]
        return self._with(terms, None if self.base is None else self.base * other)

    __radd__ = __add__
    __rmul__ = __mul__

    def _added_to(self, other: Stream) -> Stream:
        if self._value is not None:
            return super()._added_to(other)
        terms, bases = self.terms, [self.base, other]
        if isinstance(other, Partial) and other._value is None:
            terms, bases = other.terms + terms, [self.base, other.base]
        given = [base for base in bases if base is not None]
        return self._with(terms, reduce(Stream.__add__, given) if given else None)

    def _with(self, terms: list[Term], base: Stream | None) -> "Partial":
        return Partial(self._step, self.shape, self.group, terms, base)

    def _resolve(self) -> Tensor:
        return self._reduced().tensor()

    def _normalized(self, norm: Norm) -> Tensor:
        if self._value is not None:
            return super()._normalized(norm)
        whole = self._reduced()
        normed = whole._normalized(norm)
        self._value = whole.tensor()
        return normed

    def _reduced(self) -> Stream:
        """All-reduce. The residual add stays lazy, so that it can fuse with the next norm."""
        step, total = self._step, None
        for run, scale in self.terms:
            if step.backend.fuses(self.shape[0]):
                total = run(Add(total, scale))
                continue
            parts = run(None)
            if total is None and scale == 1 and len(parts) == 1:
                total = parts[0].to(step.dtype)
            else:
                total = step.backend.add_norm(parts, step.dtype, None, Add(total, scale), None)[0]
        assert total is not None
        branch, base = Stream(step, self.shape, summed(step, self.group, total)), self.base
        del self.terms, self.base  # or the stream would keep every earlier block alive
        return branch if base is None else Sum(base, branch, 1.0)


def summed(step: Step, group: Group, shard: Tensor) -> Tensor:
    """All-reduce, batch-invariant if the backend is. It may overwrite `shard`."""
    if step.backend.deterministic and group.size > 2:
        # A ring all-reduce sums each element in an order that depends on its position.
        return reduce(Tensor.add, group.all_gather(shard).float().unbind()).to(shard.dtype)
    return group.all_reduce(shard.contiguous())
