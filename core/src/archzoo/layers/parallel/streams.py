"""Stream values that are spread over ranks. Each has the whole value's shape, and can give it."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from torch import Tensor

from archzoo.distributed.group import Group
from archzoo.kernels.specs import Add, Norm
from archzoo.layers.parallel.partition import Partition
from archzoo.layers.stream import Step, Stream, Sum


class Sliced(Stream):
    """Each rank has some of the columns."""

    def __init__(self, step: Step, share: Tensor, cut: Partition) -> None:
        super().__init__(step, (len(share), cut.size))
        self.share = share
        self.cut = cut

    def __mul__(self, other: "Stream | Tensor | float") -> Stream:
        if isinstance(other, int | float):
            return sliced(self, self.share * other, self.cut)
        if other.shape == self.shape:
            factor = own(other, self.cut) if isinstance(other, Stream) else self.cut.take(other)
            return sliced(self, self.share * factor, self.cut)
        if other.shape == (self.shape[0], 1):
            column = other.tensor() if isinstance(other, Stream) else other
            return sliced(self, self.share * column, self.cut)
        return super().__mul__(other)

    __rmul__ = __mul__

    def _resolve(self) -> Tensor:
        return self.cut.join(self.share)


def own(x: Stream, cut: Partition | None) -> Tensor:
    """This rank's columns of a stream. One that is cut in the same way costs nothing."""
    if cut is None:
        return x.tensor()
    return x.share if isinstance(x, Sliced) and x.cut == cut else cut.take(x.tensor())


def sliced(x: Stream, share: Tensor, cut: Partition | None) -> Stream:
    """As `x.like`, for this rank's columns."""
    if cut is None:
        return x.like(share)
    return Sliced(x._step, share.to(x._step.dtype).contiguous(), cut)


class Term(NamedTuple):
    """This rank's part of a last projection. `run` behaves as `Backend.out_proj`."""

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
        """The add is still to come, so that it can join the next norm."""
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


def summed(step: Step, group: Group, share: Tensor) -> Tensor:
    """The sum over the ranks. It may overwrite `share`."""
    if step.backend.deterministic and group.size > 2:
        # A ring adds each element up in an order that depends on where it lies.
        return reduce(Tensor.add, group.all_gather(share).float().unbind()).to(share.dtype)
    return group.all_reduce(share.contiguous())
