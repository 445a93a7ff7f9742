"""Projections into a sub-layer (column-parallel under TP) and out of it (row-parallel)."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.specs import Act, Add, LoraUpdate, Norm, Weight
from archzoo.layers import activation
from archzoo.layers.module import Module, parameter
from archzoo.layers.parallel.partition import Partition, Sharder
from archzoo.layers.parallel.sharding import Heads, check_width, partition_of, uneven_heads
from archzoo.layers.parallel.streams import Partial, Sliced, Term, local_columns, summed
from archzoo.layers.stream import Product, Step, Stream, expect


class LowRank(NamedTuple):
    """A LoRA update `up @ down`, which is never added to the weight itself."""

    down: Tensor
    up: Tensor
    owners: Tensor | None = None
    """For several adapters side by side, int32 [rank]: the id of each component's adapter."""

    def project(self, step: Step, x: Tensor, norm: Norm | None = None) -> Tensor:
        """`x` times `down`, with zeros for the adapters that are not the row's own."""
        foreign, owners, batch = None, self.owners, step.batch
        if owners is not None:
            if len(x) != batch.shape.rows:
                raise Unsupported("named adapters need projections of one row for each token")
            foreign = batch.once(id(owners), lambda: batch.device.adapter_ids[:, None] != owners)
        return step.backend.lora_shrink(x, self.down, norm, foreign)


class Linear(Module):
    """A weight [out, in], or a stack of them, whose rows may be several named parts.

    In a weight map the parts stand in for the layer: `attn.qkv` with parts q, k and v is mapped
    as `attn.q`, `attn.k` and `attn.v`. `inputs`, `outputs` and `parts` are those of the whole
    weight, even where a rank holds only a shard of it.
    """

    lora: LowRank | None = None
    dora_scale: Tensor | None = None
    """DoRA's fp32 factor on each output, applied after the LoRA update and before the bias."""
    _partition: Partition | None = None
    """How its inputs or its outputs are partitioned under TP, if they are."""

    def __init__(
        self, inputs: int, outputs: int | Mapping[str, int], bias: bool, stack: int | None = None
    ) -> None:
        super().__init__()
        self.parts = dict(outputs) if isinstance(outputs, Mapping) else {}
        self.inputs = inputs
        self.outputs = sum(outputs.values()) if isinstance(outputs, Mapping) else outputs
        self.stack = stack
        leading = () if stack is None else (stack,)
        self.weight: Weight = parameter(*leading, self.outputs, inputs)
        self.bias = parameter(*leading, self.outputs) if bias else None

    def extra_repr(self) -> str:
        stack = "" if self.stack is None else f"{self.stack} x "
        outputs = " + ".join(f"{name} {size}" for name, size in self.parts.items()) or self.outputs
        return f"{stack}{self.inputs} -> {outputs}" + ("" if self.bias is None else ", bias")

    def _shard_outputs(self, sharder: Sharder, partition: Partition) -> None:
        for name in "weight", "bias":
            sharder.parameter(self, name, partition, int(self.stack is not None))
        self._partition = partition
        sharder.done.add(self)

    def _shard_inputs(self, sharder: Sharder, partition: Partition) -> None:
        """Every rank holds the bias."""
        sharder.parameter(self, "weight", partition, -1)
        self._partition = partition
        sharder.done.add(self)

    def _local_bias(self) -> Tensor | None:
        """In a row-parallel layer, only rank 0 adds the bias."""
        return None if self._partition is not None and self._partition.group.rank else self.bias

    def _product(self, x: Stream, act: Act | None = None, fp32: bool = False) -> Tensor:
        backend = expect(x, self.inputs, self).backend
        tensor, norm = x._as_input()
        if self.lora is None:
            return backend.in_proj(tensor, self.weight, self.bias, norm, act, fp32)
        if fp32:
            y = backend.in_proj(tensor, self.weight, self._bias_before_dora, norm, fp32=True)
            low = self.lora.project(x._step, tensor, norm)
            y = y + backend.in_proj(low, self.lora.up, fp32=True)
        elif self.dora_scale is None:
            return self._with_lora(x._step, tensor, norm, act)[0]
        else:
            y = self._with_lora(x._step, tensor, norm)[0]
        if self.dora_scale is not None:
            y = self._with_dora(y, self.dora_scale)
        return y if act is None else backend.activate(y, act)

    @property
    def _bias_before_dora(self) -> Tensor | None:
        """With DoRA, `_with_dora` adds the bias instead."""
        return self.bias if self.dora_scale is None else None

    def _with_lora(
        self,
        step: Step,
        x: Tensor,
        norm: Norm | None = None,
        act: Act | None = None,
        split: bool = False,
    ) -> Tensor:
        """The projection plus the LoRA update, as `Backend.lora_proj` gives it."""
        assert self.lora is not None
        update = LoraUpdate(self.lora.project(step, x, norm), self.lora.up)
        bias = self._bias_before_dora
        return step.backend.lora_proj(x, self.weight, bias, norm, act, update, split)

    def _with_dora(self, y: Tensor, scale: Tensor) -> Tensor:
        scaled = y * scale
        return (scaled if self.bias is None else scaled.add_(self.bias)).to(y.dtype)


class ColumnLinear(Linear):
    """A sub-layer's first projection. It is fused with the pending norm and with `act`.

    With `gated`, `outputs` has two parts of one size, and the result is `act(first) * second`.
    `heads` says how TP splits the outputs; by default each part splits evenly.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        act: str | activation.Activation | None = None,
        gated: bool = False,
        heads: Sequence[Heads] = (),
    ) -> None:
        super().__init__(inputs, outputs, bias)
        self._heads = tuple(heads)
        if heads:
            check_width(heads, self.outputs, "a ColumnLinear's output")
        if gated and self._heads[: len(heads) // 2] != self._heads[len(heads) // 2 :]:
            raise ArchzooError("a gated ColumnLinear needs the same heads for both of its parts")
        if gated and (act is None or len(self.parts) != 2 or len(set(self.parts.values())) != 1):
            raise ArchzooError("a gated ColumnLinear needs an activation and two equal parts")
        self.act = None if act is None else activation.resolve(act, gated)

    def forward(self, x: Stream) -> Stream:
        y, partition = self._product(x, self.act), self._partition
        if partition is None:
            return Stream(x._step, tuple(y.shape), y)
        return Sliced(x._step, y, partition.half if self.act and self.act.gated else partition)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.act is None else f", {self.act.function}")

    def _uneven(self, ranks: int) -> str | None:
        return uneven_heads(self._heads, ranks)

    def _shard(self, sharder: Sharder) -> None:
        sizes = self.parts.values() or [self.outputs]
        if self._heads:
            if (partition := partition_of(self._heads, sharder)) is not None:
                self._shard_outputs(sharder, partition)
        elif not any(size % sharder.size for size in sizes):
            self._shard_outputs(sharder, sharder.partition(*sizes))


class RowLinear(Linear):
    """A sub-layer's last projection. It is lazy, so that the residual add can fuse with it."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Stream) -> Stream:
        step = expect(x, self.inputs, self)
        if self._partition is not None:
            return self._partial(x, self._partition)
        if self.dora_scale is not None:
            return x.like(self._product(x))
        run = partial(step.backend.out_proj, x.tensor(), self.weight, self.bias)
        if self.lora is not None:
            run = partial(self._adapted_out_proj, step, x.tensor())
        return Product(step, (x.shape[0], self.outputs), run)

    def _adapted_out_proj(self, step: Step, x: Tensor, add: Add | None) -> Tensor:
        parts = self._with_lora(step, x, split=True)
        return parts if add is None else step.backend.add_norm(parts, x.dtype, None, add, None)[0]

    def _partial(self, x: Stream, partition: Partition) -> Stream:
        backend, shard = x._step.backend, local_columns(x, partition)
        if self.dora_scale is not None:
            y = summed(x._step, partition.group, self._with_lora(x._step, shard)[0])
            return x.like(self._with_dora(y, self.dora_scale))
        terms = [Term(partial(backend.out_proj, shard, self.weight, self._local_bias()))]
        if self.lora is not None:
            low = self.lora.project(x._step, shard)
            terms.append(Term(partial(backend.out_proj, low, self.lora.up, None)))
        return Partial(x._step, (x.shape[0], self.outputs), partition.group, terms)

    def _shard(self, sharder: Sharder) -> None:
        if not self.inputs % sharder.size:
            self._shard_inputs(sharder, sharder.partition(self.inputs))
