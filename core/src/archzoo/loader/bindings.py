"""A weight map applied to a model: which stored tensor fills which slices of which parameters."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.distributed.group import Group
from archzoo.errors import BadCheckpoint, BadRequest, Unsupported, some
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Packed, cdiv
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.norm import Norm
from archzoo.layers.parallel.partition import Shuffled
from archzoo.layers.stateful import is_looped
from archzoo.loader.params import ParamSlice, Run, plain_memory, runs, shifted, slices_of
from archzoo.quant.bits import Window
from archzoo.registry.weight_map import Entry, Stored, WeightMap


class Piece(NamedTuple):
    """A part of a stored tensor that this rank holds."""

    window: Window
    """Where it lies in the stored tensor; empty for all of it."""
    to_out_in: tuple[int | slice, ...]
    """Where it lies in the tensor as [out, in]."""
    binding: "Binding"
    """From a stored tensor that is just this part to the rank's memory."""
    first: bool
    """Whether no earlier rank holds it too."""


@dataclass(frozen=True, eq=False)
class Binding:
    """One stored tensor and the slots that it holds: all of each, or one expert's share."""

    name: str
    slots: tuple[ParamSlice, ...]
    stored: Stored
    expert: int | None
    pattern: str | None = None
    """Its name with `{s}`, if it is one run of a table's rows."""

    @property
    def is_first(self) -> bool:
        """Of the experts or the runs of rows that fill its slots."""
        return not self.expert and not (self.pattern and self.slots[0].rows.start)

    def shape(self) -> tuple[int, ...]:
        """The shape that the stored tensor must have."""
        shape, rows = self._padded_shape(), self.stored.rows
        if self.stored.stacked:
            return self.stored.groups, shape[0] // self.stored.groups, *shape[1:]
        return shape if rows is None else (rows, *shape[1:])

    def _padded_shape(self) -> tuple[int, ...]:
        shape = self._fused_shape()
        if self.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return (shape[0] * shape[1], *shape[2:]) if self._flat else shape

    def load(self, tensor: Tensor) -> None:
        if any(isinstance(slot.weight, Packed) for slot in self.slots):
            raise Unsupported(f"{self.name} is quantised in this model, so it cannot be written")
        values = self.to_out_in(tensor)
        if (place := self.slots[0].place) is not None and isinstance(place.partition, Shuffled):
            values = values[..., place.partition.order.to(values.device)]
        for piece in self.pieces():
            piece.binding.spread(values[piece.to_out_in], plain_memory)

    def pieces(self) -> Iterator[Piece]:
        if (group := self.group) is None:
            yield Piece((), (), self, True)
            return
        for run in runs(self.slots, self.stored.groups, group.rank):
            if self.expert is None and not self._flat:
                yield self._piece(run, None)
            else:
                experts = run.box[0] if self._flat else {self.expert}
                yield from (self._piece(run, e) for e in experts if e in run.box[0])

    def in_range(self, tensor: Tensor) -> bool:
        """Whether a tensor is fit for a parameter of integers, if this is one."""
        if (allowed := self.slots[0].integers) is None:
            return True
        whole = tensor.dtype in (torch.int32, torch.int64)
        return whole and all(int(bound) in allowed for bound in tensor.aminmax())

    def changed(self, tensor: Tensor) -> Tensor:
        """A stored tensor after its `transform`."""
        if not self.in_range(tensor):
            raise BadCheckpoint(f"{self.name} must hold integers in {self.slots[0].integers}")
        if self.stored.stacked:
            tensor = tensor.flatten(0, 1)
        elif self.stored.rows is not None:
            padding = self._padded_shape()[0] - len(tensor)
            tensor = torch.cat([tensor, tensor.new_zeros(padding, *tensor.shape[1:])])
        if self.stored.transform is None or self.slots[0].attribute != "weight":
            return tensor
        return self.stored.transform(tensor.float())

    def to_out_in(self, tensor: Tensor) -> Tensor:
        """A stored tensor as [experts, if it has them all; outputs; inputs]."""
        tensor = self.changed(tensor)
        if self._flat:
            tensor = tensor.unflatten(0, (self.slots[0].stack, -1))
        return tensor.mT if self.transposed else tensor

    def spread(self, tensor: Tensor, memory: Callable[[ParamSlice], Tensor | None]) -> None:
        """Copy an [out, in] tensor's rows to where each slot has them in its `memory`, if any."""
        axis, pieces = self._axis, [tensor]
        if fused := len(self.slots) > 1:
            sizes = [shape[axis] // self.stored.groups for shape in self._shapes()]
            pieces = list(self._grouped(tensor).split(sizes, axis + 1))
        for slot, piece in zip(self.slots, pieces, strict=True):
            if (whole := memory(slot)) is not None:
                view = self._view(slot, whole)
                (self._grouped(view) if fused else view).copy_(piece)

    def export(self) -> Tensor:
        """A copy in the stored layout, with packed weights in fp32. A `transform` is not undone.

        Where ranks share out the weight, all of them must ask, and each gets all of it.
        """
        tensor = self._copied() if self.group is None else self._gathered(self.group)
        return tensor[: self.stored.rows].view(self.shape()) if tensor.ndim else tensor

    def _copied(self) -> Tensor:
        views, axis = [self._values(slot) for slot in self.slots], self._axis
        tensor = views[0]
        if len(views) > 1:
            tensor = torch.cat([self._grouped(view) for view in views], axis + 1)
            tensor = tensor.flatten(axis, axis + 1)
        tensor = tensor.mT if self.transposed else tensor
        return tensor.clone(memory_format=torch.contiguous_format).view(self._padded_shape())

    @property
    def group(self) -> Group | None:
        """The TP group that shards it, if any."""
        return next((place.partition.group for slot in self.slots if (place := slot.place)), None)

    @property
    def transposed(self) -> bool:
        return self.stored.transposed and len(self._shapes()[0]) - self._axis == 2

    @property
    def _axis(self) -> int:
        """The axis of outputs, along which parts are fused."""
        return int(self.slots[0].stack is not None and self.expert is None)

    @property
    def _flat(self) -> bool:
        return self.stored.flat and self._axis == 1

    def _piece(self, run: Run, expert: int | None) -> Piece:
        box = list(run.box[expert is not None :])
        to_out_in: tuple[int | slice, ...] = _window(box)
        if self.transposed:
            box[-2:] = box[-1], box[-2]
        if self._flat and expert is not None:
            box[0] = shifted(box[0], expert * self.shape()[0] // (self.slots[0].stack or 1))
            to_out_in = expert, *to_out_in
        stored = Stored(self.stored.name, groups=run.groups, transposed=self.stored.transposed)
        own = None if expert is None else expert - run.box[0].start
        return Piece(_window(box), to_out_in, Binding(self.name, run.slots, stored, own), run.first)

    def _gathered(self, group: Group) -> Tensor:
        weights = [slot.weight for slot in self.slots]
        memory = [w.codes.new_empty(0).float() if isinstance(w, Packed) else w for w in weights]
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in memory})
        whole = memory[0].new_zeros(self._padded_shape(), dtype=dtype)
        for window, _, binding, first in self.pieces():
            if first:
                whole[window] = binding.export()
        group.all_reduce(whole.view(torch.uint8))  # as bytes, so that every bit survives
        if (place := self.slots[0].place) is not None and isinstance(place.partition, Shuffled):
            return whole.index_select(-1 - self.transposed, place.partition.order.argsort())
        return whole

    def _view(self, slot: ParamSlice, whole: Tensor) -> Tensor:
        view = slot.within(whole)
        return view if self.expert is None else view[self.expert]

    def _values(self, slot: ParamSlice) -> Tensor:
        weight = slot.weight
        if isinstance(weight, Tensor):
            return self._view(slot, weight.data)
        if self.expert is None:
            return slot.within(dense(weight, torch.float32))
        return dense(weight[self.expert][slot.rows], torch.float32)

    def _shapes(self) -> list[tuple[int, ...]]:
        return [slot.shape()[self.expert is not None :] for slot in self.slots]

    def _grouped(self, tensor: Tensor) -> Tensor:
        grouped: Tensor = tensor.unflatten(self._axis, (self.stored.groups, -1))
        return grouped

    def _fused_shape(self) -> tuple[int, ...]:
        shapes, axis = self._shapes(), self._axis
        if len(shapes) == 1:
            return shapes[0]
        sizes = [shape[axis] for shape in shapes]
        if any(size % self.stored.groups for size in sizes):
            raise BadCheckpoint(
                f"{self.name}: {sizes} rows do not form {self.stored.groups} groups"
            )
        return (*shapes[0][:axis], sum(sizes), *shapes[0][axis + 1 :])


def _window(box: list[range]) -> Window:
    return tuple(slice(run.start, run.stop) for run in box)


Alternatives = list[list[Binding]]
"""Alternative sets of stored tensors that fill the same slots; the usual one first."""


def bind(model: CausalLM, weight_map: WeightMap) -> list[Alternatives]:
    """Every slot is covered exactly once, or the map is refused. A tied head may be left out."""
    slots = list(slices_of(model))
    by_module: dict[str, dict[str, ParamSlice]] = {}
    for slot in slots:
        by_module.setdefault(slot.name.rpartition(".")[0], {})[slot.attribute] = slot
        by_module[slot.name] = {"": slot}
    found = []
    blocks = [i for i, block in enumerate(model.blocks) if not is_looped(block)]
    for rule in weight_map._rules(blocks):
        modules = [name for entry in rule[0] for name in entry.ours]
        for attribute in dict.fromkeys(a for name in modules for a in by_module.get(name, ())):
            found.append(
                [[b for entry in way for b in _bind(entry, attribute, by_module)] for way in rule]
            )
    uses = Counter(slot.name for ways in found for b in ways[0] if b.is_first for slot in b.slots)
    optional = {"head.weight"} if model.head.tied else set()
    if unmapped := [s.name for s in slots if not uses[s.name] and s.name not in optional]:
        raise BadRequest(f"the weight map does not say where to find {some(unmapped)}")
    if twice := [name for name, times in uses.items() if times > 1]:
        raise BadRequest(f"the weight map fills {some(twice)} more than once")
    return found


def export(model: CausalLM, weight_map: WeightMap, way: int = 0) -> dict[str, Tensor]:
    """The model's weights under the checkpoint's names, in the `way`-th layout of each rule."""
    return {
        binding.name: binding.export()
        for ways in bind(model, weight_map)
        for binding in ways[min(way, len(ways) - 1)]
        if not (model.head.tied and binding.slots[0].name == "head.weight")
    }


def by_fit(ways: Alternatives, shapes: Mapping[str, tuple[int, ...]]) -> Alternatives:
    """First the layout with the most of these tensors. Between equal ones, shapes decide."""

    def fit(way: list[Binding]) -> tuple[float, bool]:
        found = [b for b in way if b.name in shapes]
        return len(found) / len(way), all(shapes[b.name] == b.shape() for b in found[:1])

    ways = [_recut(way, shapes) for way in ways]
    return sorted(ways, key=fit, reverse=True) if len(ways) > 1 else ways


def _recut(way: list[Binding], shapes: Mapping[str, tuple[int, ...]]) -> list[Binding]:
    """A table's runs of rows, cut as the checkpoint has them, if they add up."""
    if (pattern := way[0].pattern) is None:
        return way
    names = takewhile(shapes.__contains__, way[0].stored._shard_names(pattern))
    heights = [(shapes[name] or (0,))[0] for name in names]
    if 0 in heights or sum(heights) != way[-1].slots[0].rows.stop:
        return way
    return _in_shards(pattern, way[0].slots[0], way[0].stored, heights)


def _in_shards(pattern: str, slot: ParamSlice, stored: Stored, heights: list[int]) -> list[Binding]:
    slots = (replace(slot, rows=slice(*ends)) for ends in pairwise(accumulate(heights, initial=0)))
    pairs = zip(stored._shard_names(pattern), slots, strict=False)
    return [Binding(name, (run,), stored, None, pattern) for name, run in pairs]


def _bind(
    entry: Entry, attribute: str, by_module: dict[str, dict[str, ParamSlice]]
) -> list[Binding]:
    """`attribute` is empty where the entry names a parameter rather than a module."""
    slots = tuple(by_module[n][attribute] for n in entry.ours if attribute in by_module.get(n, ()))
    if not slots:
        return []
    stored, stack = entry.stored, slots[0].stack
    suffixes = {"weight": stored.weight, "bias": stored.bias, "": ""}
    name = stored.name + suffixes.get(attribute, f".{attribute}")
    if "{s}" in name:
        shards = stored.shards if isinstance(stored.shards, int) else len(stored.shards)
        if len(slots) > 1 or slots[0].rows != slice(None) or stack or shards < 1:
            raise BadRequest(f"weight map: {name} has {{s}}, which is for one whole table")
        rows = slots[0].shape()[0]
        step = cdiv(rows, shards)
        heights = [min(step, rows - start) for start in range(0, rows, step)]
        return _in_shards(name, slots[0], stored, heights)
    if "{e}" not in name:
        return [Binding(name, slots, stored, None)]
    if isinstance(slots[0].module, Norm) and len(shape := slots[0].shape()) == 2:
        stack = shape[0]  # a gain for each head
        slots = tuple(replace(slot, stack=stack) for slot in slots)
    if stack is None:
        raise BadRequest(f"weight map: {name} has {{e}}, but {slots[0].name} is no stack")
    return [Binding(name.replace("{e}", str(e)), slots, stored, e) for e in range(stack)]
