"""How a plugin's own layer splits by heads under TP, stated as data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.layers.module import Module
from archzoo.layers.parallel.partition import Partition, Sharder
from archzoo.layers.parallel.streams import local_columns, sliced
from archzoo.layers.stream import Stream


@dataclass(frozen=True)
class Heads:
    """`count` heads of `size` values each, side by side. TP never splits one.

    Where ranks outnumber the heads, consecutive ranks hold the same head, as with KV heads.
    """

    count: int
    size: int = 1

    def __post_init__(self) -> None:
        if not all(type(n) is int and n > 0 for n in (self.count, self.size)):
            raise ArchzooError(f"there cannot be {self.count!r} heads of size {self.size!r}")

    @property
    def width(self) -> int:
        return self.count * self.size


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The heads in everything that an `Op` or a `Recurrent` reads and writes.

    Under TP its code gets one rank's heads of each, so it must take their number from the shapes.
    """

    inputs: Sequence[Sequence[Heads]]
    """For each stream, the parts of its columns."""
    output: Sequence[Heads]
    states: Sequence[Heads] = ()
    """For each state, its first axis."""
    parameters: Mapping[str, Heads] = field(default_factory=dict)
    """By name, a parameter's or buffer's first axis that is longer than one. The rest are whole."""


class Shardable(Module):
    """A layer that runs a plugin's code on tensors: all their columns, or one rank's."""

    sharding: Sharding | None = None
    """Without one, every rank runs the whole layer."""
    _input_partitions: Sequence[Partition | None] = ()
    _output_partition: Partition | None = None

    def _state_sizes(self) -> list[int]:
        """The first axis of each state."""
        return []

    def _local_inputs(self, *streams: Stream) -> list[Tensor]:
        if self.sharding is not None:
            name, inputs = type(self).__name__, self.sharding.inputs
            if len(inputs) != len(streams):
                raise ArchzooError(
                    f"{name}'s sharding has {len(inputs)} inputs, but it was given {len(streams)}"
                )
            for heads, x in zip(inputs, streams, strict=True):
                check_width(heads, x.shape[-1], f"{name}'s input")
        partitions = self._input_partitions or [None] * len(streams)
        return [local_columns(*pair) for pair in zip(streams, partitions, strict=True)]

    def _output(self, x: Stream, y: Tensor) -> Stream:
        whole, partition = x.like(y), self._output_partition
        if y.dtype == torch.int32 and self.sharding is None:  # ids, for an `Embedding`
            return Stream(x._step, whole.shape, y.contiguous())
        if partition is None:
            if self.sharding is not None:
                check_width(self.sharding.output, y.shape[-1], f"{type(self).__name__}'s output")
            return whole
        if y.shape[-1] != partition.length:
            raise ArchzooError(
                f"{type(self).__name__} gave {y.shape[-1]} columns, "
                f"but this rank's heads have {partition.length}"
            )
        return sliced(x, whole.tensor(), partition)

    def _uneven(self, ranks: int) -> str | None:
        if (s := self.sharding) is None:
            return None
        return uneven_heads(chain(*s.inputs, s.output, s.states, s.parameters.values()), ranks)

    def _shard(self, sharder: Sharder) -> None:
        if (sharding := self.sharding) is None:
            return
        layer, sizes = type(self).__name__, self._state_sizes()
        if len(sharding.states) != len(sizes):
            raise ArchzooError(
                f"{layer}'s sharding has {len(sharding.states)} states, but it keeps {len(sizes)}"
            )
        for heads, size in zip(sharding.states, sizes, strict=True):
            check_width([heads], size, f"the first axis of {layer}'s state")
        buffers = dict(self.named_buffers(recurse=False))
        own = buffers | dict(self.named_parameters(recurse=False))
        for name, heads in sharding.parameters.items():
            if name not in own or not own[name].ndim:
                raise ArchzooError(f"{layer} has no parameter {name!r} with an axis to shard")
            axis = next((axis for axis, size in enumerate(own[name].shape) if size > 1), 0)
            check_width([heads], own[name].shape[axis], f"the first axis of {layer}.{name}")
            if (partition := partition_of([heads], sharder)) is None:
                continue
            if name in buffers:
                setattr(self, name, partition.take(buffers[name], axis))
            else:
                sharder.parameter(self, name, partition, axis)
        self._input_partitions = [partition_of(heads, sharder) for heads in sharding.inputs]
        self._output_partition = partition_of(sharding.output, sharder)


def check_width(parts: Sequence[Heads], width: int, what: str) -> None:
    if sum(heads.width for heads in parts) != width:
        stated = " + ".join(f"{heads.count} x {heads.size}" for heads in parts)
        raise ArchzooError(f"{what} has size {width}, but its heads are {stated}")


def uneven_heads(parts: Iterable[Heads], ranks: int) -> str | None:
    """For a layer's `_uneven`."""
    odd = (heads for heads in parts if heads.count % ranks and ranks % heads.count)
    return next((f"{heads.count} heads or groups" for heads in odd), None)


def partition_of(parts: Sequence[Heads], sharder: Sharder) -> Partition | None:
    """None if every rank holds all of them."""
    if all(heads.count == 1 for heads in parts):
        return None
    return sharder.partition(*((heads.width, min(heads.count, sharder.size)) for heads in parts))
