"""Layers with recurrent state: a plugin's own, a short convolution, and the gated delta rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.batch import Batch
from archzoo.kernels.chains import by_link
from archzoo.kernels.reference.recurrent import by_sequence, by_token
from archzoo.kernels.specs import Convolution, DeltaRule
from archzoo.layers import activation
from archzoo.layers.attention import MAX_HEAD_DIM
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.module import parameter
from archzoo.layers.norm import RMSNorm
from archzoo.layers.parallel.partition import Partition, Sharder, uneven
from archzoo.layers.parallel.sharding import (
    Heads,
    Shardable,
    check_width,
    partition_of,
    uneven_heads,
)
from archzoo.layers.parallel.streams import local_columns, sliced
from archzoo.layers.stateful import StateKind, StateLayer
from archzoo.layers.stream import Step, Stream, expect

MAX_TAPS = 16


class _StateIndices(NamedTuple):
    row_starts: Tensor
    states_in: Tensor
    states_out: Tensor
    decoding: Tensor


class StateBatch(NamedTuple):
    """A step's sequences, for `Recurrent.kernel`. The tensors are int32, on the device.

    A launch may depend on shapes and on the two flags, but not on the tensors' values. A padding
    sequence has no rows, and rows from `row_starts[-1]` on are padding. A sequence may read and
    write one slot, but none reads a slot that another writes.
    """

    row_starts: Tensor
    """[sequences + 1]: sequence `s` has the rows from `row_starts[s]` to `row_starts[s + 1]`."""
    states_in: Tensor
    """[sequences]: the slot that holds its state, or -1 to start from zeros."""
    states_out: Tensor
    """[sequences]: the slot that takes its new state, or -1 for none."""
    decoding: Tensor
    """[1]: how many sequences decode. They come first, with one row each."""
    decodes: bool
    """Whether any sequence may decode."""
    prefills: bool
    """Whether any sequence may follow those that decode."""
    deterministic: bool = False
    """Whether the result must have the same bits however the sequences are chunked and batched."""

    @property
    def indices(self) -> _StateIndices:
        """The four tensors, as one argument of a kernel that calls `archzoo.layers.triton`."""
        return _StateIndices(*self[:4])


class Recurrent(StateLayer, Shardable):
    """A recurrent layer of your own. Give the shape of each of its states, and write `scan`.

    States are held in `dtype`, and are zeros where a sequence begins. Calling the layer with
    streams runs `scan` on each sequence of the step, so its model runs without CUDA graphs.

    Define the method `kernel`, and it runs in place of `scan` wherever Triton does, inside CUDA
    graphs. It takes all rows of each stream, each state's pool [slots, *shape] and a `StateBatch`.
    It writes the new states to the pools, and returns the output's rows.
    """

    kernel: Callable[..., Tensor]
    deterministic_kernel = False
    """Whether `kernel` honours `StateBatch.deterministic`. If not, `scan` runs in that mode."""

    def __init__(self, *shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if not shapes or not all(map(_is_shape, shapes)):
            raise ArchzooError(
                f"{type(self).__name__} needs a shape for each state, such as (heads, size), "
                f"not {', '.join(map(repr, shapes)) or 'none'}"
            )
        self._kinds: list[StateKind] = [(tuple(shape), dtype) for shape in shapes]

    def scan(self, *tensors: Any) -> tuple[Tensor, ...]:
        """From one sequence's next rows of each stream, then each state, to the output's rows,
        then each new state. Rows are [tokens, width]; the result must not depend on how a
        sequence is chunked.
        """
        raise ArchzooError(f"{type(self).__name__} must define scan(), in plain torch")

    def forward(self, x: Stream, *more: Stream) -> Stream:
        name = type(self).__name__
        if not all(isinstance(value, Stream) for value in (x, *more)):
            raise ArchzooError(f"{name} takes only Streams; use h.like(tensor)")
        step, inputs = x._step, self._local_inputs(x, *more)
        backend, pools = step.backend, self._memory(step)
        exact = backend.deterministic
        if self._captures and backend.runs_kernels and (self.deterministic_kernel or not exact):
            run = partial(by_link, partial(self._launch, inputs, pools, exact), step.batch)
        else:
            scan = by_token(self._checked, len(inputs)) if exact else self._checked
            run = partial(by_sequence, scan, inputs, pools, step.batch)
        return self._output(x, backend.custom(name, run))

    def extra_repr(self) -> str:
        return "state " + ", ".join(" x ".join(map(str, shape)) for shape, _ in self._kinds)

    @property
    def _captures(self) -> bool:  # type: ignore[override]
        """An attribute named `kernel`, such as a convolution's, is not a kernel."""
        kind = type(self)
        return callable(getattr(kind, "kernel", None)) and kind.scan is not Recurrent.scan

    def _states(self) -> list[StateKind]:
        return self._kinds

    def _state_sizes(self) -> list[int]:
        return [shape[0] if shape else 1 for shape, _ in self._kinds]

    def _shard(self, sharder: Sharder) -> None:
        super()._shard(sharder)
        for index, heads in enumerate(self.sharding.states if self.sharding else ()):
            if (partition := partition_of([heads], sharder)) is not None:
                shape, dtype = self._kinds[index]
                self._kinds[index] = (partition.length, *shape[1:]), dtype

    def _launch(
        self, inputs: Sequence[Tensor], pools: Sequence[Tensor], exact: bool, batch: Batch
    ) -> Tensor:
        at, shape = batch.device, batch.shape
        indices = at.row_starts, at.states_in, at.states_out, at.decoding
        y = self.kernel(*inputs, *pools, StateBatch(*indices, shape.decodes, shape.prefills, exact))
        if not isinstance(y, Tensor) or y.shape[:-1] != inputs[0].shape[:1]:
            found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise ArchzooError(
                f"{type(self).__name__}.kernel must return the output [{len(inputs[0])}, width] "
                f"alone, and write the new states to the pools; it gave {found}"
            )
        return y

    def _checked(self, *tensors: Tensor) -> Sequence[Tensor]:
        result = self.scan(*tensors)
        items = result if isinstance(result, tuple | list) else [result]
        found = [list(t.shape) if isinstance(t, Tensor) else [type(t).__name__] for t in items]
        rows, states = len(tensors[0]), [list(shape) for shape, _ in self._kinds]
        if found[1:] != states or found[0][:-1] != [rows]:
            raise ArchzooError(
                f"{type(self).__name__}.scan must return the output [{rows}, width] and then each "
                f"new state, {', '.join(map(str, states))}; it gave {', '.join(map(str, found))}"
            )
        return items


class CausalConv(StateLayer):
    """Each channel's weighted sum of its last `taps` values, as a depthwise `Conv1d` stores it.

    With `gated`, it takes [before | after | x] and gives `after * convolved(before * x)`.
    `heads` says how TP splits the channels; by default they split evenly. The channels may be
    named parts, which stand in for the layer in a weight map, as a `ColumnLinear`'s do.
    """

    _partitions: tuple[Partition | None, Partition | None] = None, None
    """Of its input and of its output."""

    def __init__(
        self,
        channels: int | Mapping[str, int],
        taps: int,
        *,
        bias: bool = False,
        act: str | None = None,
        gated: bool = False,
        heads: Sequence[Heads] = (),
    ) -> None:
        super().__init__()
        self.parts = dict(channels) if isinstance(channels, Mapping) else {}
        channels = sum(channels.values()) if isinstance(channels, Mapping) else channels
        self._heads = tuple(heads)
        if heads:
            check_width(heads, channels, "a CausalConv's output")
        if not 2 <= taps <= MAX_TAPS:
            raise Unsupported(f"a convolution can span 2 to {MAX_TAPS} tokens, not {taps}")
        self.channels, self.taps, self.gated = channels, taps, gated
        self.weight = parameter(channels, 1, taps)
        self.bias = parameter(channels) if bias else None
        self.act = None if act is None else activation.resolve(act, gated=False)

    def forward(self, x: Stream) -> Stream:
        step = expect(x, self.channels * (3 if self.gated else 1), self)
        return sliced(
            x, self._convolved(local_columns(x, self._partitions[0]), step), self._partitions[1]
        )

    def extra_repr(self) -> str:
        notes = self.bias is not None and "bias", self.act and self.act.function
        words = f"{self.channels} x {self.taps} taps", *notes, self.gated and "gated"
        return ", ".join(word for word in words if isinstance(word, str))

    def _convolved(self, x: Tensor, step: Step) -> Tensor:
        spec = Convolution(self.weight, self.bias, self.act, self.gated)
        return step.backend.convolve(x, spec, self._memory(step)[0], step.batch)

    def _states(self) -> list[StateKind]:
        return [((self.taps - 1, len(self.weight)), None)]

    def _uneven(self, ranks: int) -> str | None:
        if self._heads:
            return uneven_heads(self._heads, ranks)
        return uneven(self.channels, "convolution channels", ranks)

    def _shard(self, sharder: Sharder) -> None:
        heads = self._heads or (Heads(self.channels),)
        if (partition := partition_of(heads, sharder)) is None:
            return
        for name in "weight", "bias":
            sharder.parameter(self, name, partition)
        self._partitions = partition_of(heads * 3, sharder) if self.gated else partition, partition


class GatedDeltaNet(StateLayer):
    """Linear attention by the gated delta rule: the whole sub-layer, with its state in fp32.

    `q`, `k` and `v` pass through `conv`, and q and k are scaled to length one. For each token, a
    head's state decays by `exp(-exp(A_log) * softplus(a + dt_bias))`, and what it holds for k
    moves towards v by `sigmoid(b)`. What it then holds for q goes through `norm`, times `gate(z)`,
    to `o`. Map each of these names; mapping the layer itself covers `A_log` and `dt_bias`.
    """

    keep_fp32 = "A_log", "dt_bias"
    _partitions: tuple[Partition | None, Partition | None, Partition | None] = None, None, None
    """Of `qkvz`, of `ba` and of the heads' outputs."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        key_dim: int,
        value_dim: int,
        key_heads: int | None = None,
        taps: int = 4,
        act: str | None = "silu",
        eps: float = 1e-6,
        gate: str = "silu",
    ) -> None:
        super().__init__()
        key_heads = heads if key_heads is None else key_heads
        if heads < 1 or key_heads < 1 or heads % key_heads:
            raise ArchzooError(f"{heads} delta-rule heads cannot share {key_heads} key heads")
        if not (1 <= key_dim <= MAX_HEAD_DIM and 1 <= value_dim <= MAX_HEAD_DIM):
            raise Unsupported(
                f"the delta rule's keys have size {key_dim} and its values {value_dim}; "
                f"each can be 1 to {MAX_HEAD_DIM}"
            )
        self.heads, self.key_heads = heads, key_heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.gate = activation.resolve(gate, gated=False).function
        keys, values = key_heads * key_dim, heads * value_dim
        self.qkvz = ColumnLinear(hidden, {"q": keys, "k": keys, "v": values, "z": values})
        # Separate, since checkpoints that quantise the large projection leave this one as it is.
        self.ba = ColumnLinear(hidden, {"b": heads, "a": heads})
        self.conv = CausalConv(2 * keys + values, taps, act=act)
        self.A_log, self.dt_bias = parameter(heads), parameter(heads)
        self.norm = RMSNorm(value_dim, eps)
        self.o = RowLinear(values, hidden)

    def forward(self, x: Stream) -> Stream:
        step = expect(x, self.ba.inputs, self)
        heads = len(self.A_log)
        channels = len(self.conv.weight)
        qkvz, ba = (
            local_columns(self.qkvz(x), self._partitions[0]),
            local_columns(self.ba(x), self._partitions[1]),
        )
        qkv = self.conv._convolved(qkvz[:, :channels], step)
        key_heads = self.key_heads * heads // self.heads
        rule = DeltaRule(key_heads, self.A_log, self.dt_bias, self.norm.spec(), self.gate)
        state = self._memory(step)[0]
        y = step.backend.delta_rule(qkv, qkvz[:, channels:], ba, rule, state, step.batch)
        return self.o(sliced(x, y, self._partitions[2]))

    def extra_repr(self) -> str:
        return f"{self.heads} heads of {self.key_dim} x {self.value_dim}, {self.key_heads} for keys"

    def _states(self) -> list[StateKind]:
        return [((len(self.A_log), self.key_dim, self.value_dim), torch.float32)]

    def _uneven(self, ranks: int) -> str | None:
        return uneven(self.key_heads, "delta-rule key heads", ranks)

    def _shard(self, sharder: Sharder) -> None:
        q, k, v, z = self.qkvz.parts.values()
        qkvz, ba, values = (
            sharder.partition(q, k, v, z),
            sharder.partition(self.heads, self.heads),
            sharder.partition(v),
        )
        self.qkvz._shard_outputs(sharder, qkvz)
        self.ba._shard_outputs(sharder, ba)
        self.o._shard_inputs(sharder, values)
        sharder.parameter(self.conv, "weight", sharder.partition(q, k, v))
        for name in "A_log", "dt_bias":
            sharder.parameter(self, name, sharder.partition(self.heads))
        sharder.replicate(self.conv, self.norm)
        self._partitions = qkvz, ba, values


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(type(n) is int and n > 0 for n in shape)
