"""The parameter slices that stored tensors fill, and this rank's TP shard of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from torch import Tensor, nn

from archzoo.kernels.specs import Weight
from archzoo.layers.linear import Linear
from archzoo.layers.module import has_memory, integer_range, own_weights
from archzoo.layers.parallel.partition import ParamShard, Span, param_shards, whole_shape
from archzoo.layers.recurrent import CausalConv
from archzoo.layers.stateful import is_looped


@dataclass(frozen=True)
class ParamSlice:
    """A parameter, or one named part of a fused one."""

    name: str
    module: nn.Module
    attribute: str
    rows: slice
    stack: int | None
    own: bool = False
    """Whether it describes this rank's shard rather than the whole parameter."""

    @property
    def weight(self) -> Weight:
        """The whole parameter, or this rank's shard of it."""
        weight: Weight = getattr(self.module, self.attribute)
        return weight

    @property
    def place(self) -> ParamShard | None:
        return None if self.own else param_shards(self.module).get(self.attribute)

    @property
    def here(self) -> bool:
        """In a loaded model: whether this pipeline stage holds it."""
        return has_memory(self.weight)

    @property
    def integers(self) -> range | None:
        """The values that it may hold, if they are integers."""
        return integer_range(self.module, self.attribute)

    @property
    def row_axis(self) -> int:
        return int(self.stack is not None)

    def shape(self) -> tuple[int, ...]:
        shape = list(self.weight.shape if self.own else whole_shape(self.module, self.attribute))
        if self.rows != slice(None):
            shape[self.row_axis] = self.rows.stop - self.rows.start
        return tuple(shape)

    def within(self, whole: Tensor) -> Tensor:
        """This slot's rows of a tensor that has the parameter's rows."""
        if self.rows == slice(None):
            return whole
        return whole[self.rows] if self.stack is None else whole[:, self.rows]

    def shares(self, rank: int) -> Iterator["Share"]:
        """The runs of its rows that this rank holds."""
        box, axis, place = [range(size) for size in self.shape()], self.row_axis, self.place
        offset = self.rows.start or 0
        rows = range(offset, offset + len(box[axis]))
        spans = [Span(rows, offset, rank == 0)]
        if place is not None and place.axis == axis:
            spans = place.partition.spans
        elif place is not None:
            [span] = place.partition.spans
            box[place.axis], spans = span.whole, [Span(rows, offset, span.first)]
        stack = self.stack and len(box[0])
        for whole, start, first in spans:
            if held := range(max(whole.start, rows.start), min(whole.stop, rows.stop)):
                box[axis] = shifted(held, -offset)
                own = shifted(held, start - whole.start)
                slot = replace(self, rows=slice(own.start, own.stop), stack=stack, own=True)
                yield Share(tuple(box), slot, first)


class Share(NamedTuple):
    box: tuple[range, ...]
    """Where it lies in the slot, along each axis."""
    slot: ParamSlice
    """Where it lies in the rank's memory."""
    first: bool
    """Whether no earlier rank holds it too."""


def shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


def slices_of(model: nn.Module) -> Iterator[ParamSlice]:
    for path, module in model.named_modules():
        if is_looped(module):
            continue
        linear = module if isinstance(module, Linear) else None
        named = {path: slice(None)}
        if isinstance(module, Linear | CausalConv) and module.parts:
            parent, named, start = path.rpartition(".")[0], {}, 0
            for part, size in module.parts.items():
                named[f"{parent}.{part}"] = slice(start, start + size)
                start += size
        for (place, rows), attribute in product(named.items(), own_weights(module)):
            stack = None if linear is None else linear.stack
            yield ParamSlice(f"{place}.{attribute}".lstrip("."), module, attribute, rows, stack)


def plain_memory(slot: ParamSlice) -> Tensor | None:
    """The slot's parameter, unless it is packed."""
    weight = slot.weight
    return weight.data if isinstance(weight, Tensor) else None


class Run(NamedTuple):
    """A box in the packed tensor, which packs `slots` of the rank's memory in `groups` turns."""

    box: tuple[range, ...]
    slots: tuple[ParamSlice, ...]
    groups: int
    first: bool


def runs(slots: Sequence[ParamSlice], groups: int, rank: int) -> Iterator[Run]:
    """`slots` take turns `groups` times. Boxes have the axis of a stack, if the slots have one."""
    axis, groups = slots[0].row_axis, groups if len(slots) > 1 else 1
    heights = [slot.shape()[axis] // groups for slot in slots]
    shares = [list(slot.shares(rank)) for slot in slots]
    if (run := _whole_turns(shares, heights, axis)) is not None:
        yield run
        return
    for index, (own, height) in enumerate(zip(shares, heights, strict=True)):
        for box, slot, first in own:
            rows = box[axis]
            for turn in range(rows.start // height, (rows.stop - 1) // height + 1):
                held = range(max(rows.start, turn * height), min(rows.stop, (turn + 1) * height))
                stored = shifted(held, turn * (sum(heights) - height) + sum(heights[:index]))
                memory = shifted(held, slot.rows.start - rows.start)
                part = replace(slot, rows=slice(memory.start, memory.stop))
                yield Run(_with(box, axis, stored), (part,), 1, first)


def _whole_turns(shares: list[list[Share]], heights: list[int], axis: int) -> Run | None:
    """One run for all slots, if the rank holds the same turns of each, and all of those."""
    found = set()
    for own, height in zip(shares, heights, strict=True):
        if len(own) != 1:
            return None
        [(box, _, first)] = own
        if box[axis].start % height or box[axis].stop % height:
            return None
        turns = range(box[axis].start // height, box[axis].stop // height)
        found.add((_with(box, axis, turns), first))
    if len(found) > 1:
        return None
    rows = range(turns.start * sum(heights), turns.stop * sum(heights))
    return Run(_with(box, axis, rows), tuple(own[0].slot for own in shares), len(turns), first)


def _with(box: tuple[range, ...], axis: int, run: range) -> tuple[range, ...]:
    return (*box[:axis], run, *box[axis + 1 :])
