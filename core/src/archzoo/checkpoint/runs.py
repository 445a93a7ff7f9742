"""Where one rank's shares lie in a tensor that packs several slots along its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from archzoo.checkpoint.slots import Share, Slot, shifted


class Run(NamedTuple):
    """A box in the packed tensor, which packs `slots` of the rank's memory in `groups` turns."""

    box: tuple[range, ...]
    slots: tuple[Slot, ...]
    groups: int
    first: bool


def runs(slots: Sequence[Slot], groups: int, rank: int) -> Iterator[Run]:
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
