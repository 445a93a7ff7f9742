"""A backend that computes nothing, and lists what a GPU would launch to decode one row."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from archzoo.kernels.batch import Batch, BatchIndices, Shape
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import (
    Act,
    Add,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Groups,
    Latent,
    LayerCache,
    Norm,
    QKPrep,
    Routing,
    TopK,
    Weight,
)

T = TypeVar("T")
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


class Launch(NamedTuple):
    block: int | None
    """None for work outside the blocks, or shared by all of them."""
    what: str


class Owner(NamedTuple):
    """The module that holds a weight: its block, and its name there."""

    block: int | None
    name: str


class Recorder(TorchBackend):
    """Run a model on the meta device with this, inside `watching()`, and then read `launches`.

    A launch counts towards the block whose weights it uses, even when the lazy stream has deferred
    it until the next block.
    """

    name = "recorder"

    def __init__(self, owners: Mapping[Tensor, Owner]) -> None:
        self.launches: list[Launch] = []
        self.block: int | None = None
        """The block whose `forward` is running. The caller keeps it up to date."""
        self._owners = owners
        self._inside_launch = False

    def batch(self) -> Batch:
        """One decoding row."""
        sizes = [2 if name.endswith("_starts") else 1 for name in BatchIndices.__annotations__]
        device = BatchIndices(
            *(torch.zeros(size, dtype=torch.int32, device="meta") for size in sizes)
        )
        host = BatchIndices(*(np.arange(size, dtype=np.int32) for size in sizes))
        recorder = self

        class Shared(Batch):
            def once(self, key: Hashable, compute: Callable[[], T]) -> T:
                block, recorder.block = recorder.block, None
                result = super().once(key, compute)
                recorder.block = block
                return result

            def through(self, table: int) -> Batch:
                return self

        return Shared(Shape(1, 1, decodes=True, prefills=False), 1, device, host)

    def watching(self) -> TorchDispatchMode:
        """Also record plain torch operations on the device."""
        recorder = self

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                result = func(*args, **(kwargs or {}))
                first = result[0] if isinstance(result, tuple | list) and result else result
                name = func.overloadpacket.__name__
                works = getattr(first, "is_meta", False) and not func.is_view and name not in _FREE
                if works and not recorder._inside_launch:
                    recorder.launches.append(Launch(recorder.block, f"torch: {name}"))
                return result

        return Watch()  # type: ignore[no-untyped-call]

    def embed(
        self, ids: Tensor, table: Weight, scale: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        with self._launch(table):
            return super().embed(ids, table, scale)

    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        with self._launch(norm and norm.weight, weight, _activation(act), owner=weight):
            return super().in_proj(x, weight, bias, norm, act, fp32)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        with self._launch("multiply"):
            return super().multiply(x, y)

    def out_proj(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        with self._launch(weight, _describe(add)):
            return super().out_proj(x, weight, bias, add)

    def add_norm(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        branch_norm: Norm | None,
        add: Add,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        steps = branch_norm and branch_norm.weight, _describe(add), norm and norm.weight
        with self._launch(*(steps if any(step is not None for step in steps) else ["sum"])):
            if branch_norm is None and norm is None:  # a bare add ends what came before it
                self.launches[-1] = self.launches[-1]._replace(block=self.launches[-2].block)
            return super().add_norm(parts, dtype, branch_norm, add, norm)

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        with self._launch("rotary table"):
            return super().rotation(positions, frequencies, gain)

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        given = {"QK norm": prep.q_norm, "clip": prep.clip, "rotary": prep.rotation}
        steps = [name for name, value in given.items() if value is not None]
        steps += ["value norm"] * (prep.v_norm_eps is not None)
        steps += ["cache write"] * (prep.parts != "q")
        launches = [[*steps, "attention"]]
        if spec.chosen is not None:
            launches = [steps, ["sparse attention"], ["merge"]]
        for words in launches:
            self.launches.append(Launch(self.block, " + ".join(words)))
        return qkv.new_empty(len(qkv), spec.heads * spec.v_dim)

    def latent_attention(
        self, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
    ) -> Tensor:
        rotary, gate = ["rotary"] * (spec.rotation is not None), ["gate"] * (spec.gate is not None)
        first = self._launch(spec.norm.weight, *rotary, "cache write", spec.weight, "absorb")
        last = self._launch(spec.weight, "expand", *gate)
        with first, self._launch("attention"), self._launch("merge"), last:
            return q.new_empty(len(q), spec.heads * spec.v_dim)

    def store_rows(self, x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
        self.launches.append(Launch(self.block, "cache write"))

    def top_keys(self, scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
        self.launches.append(Launch(self.block, f"top {rule.top_k}"))

    def convolve(self, x: Tensor, spec: Convolution, state: Tensor, batch: Batch) -> Tensor:
        with self._launch(spec.weight, _activation(spec.act)):
            return x.new_empty(len(x), len(spec.weight))

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        with self._launch("L2 norms", "delta rule", spec.norm.weight):
            return z.new_empty(z.shape)

    def route_groups(self, logits: Tensor, spec: Groups) -> Routing:
        with self._launch("sigmoid", f"top {spec.top_k}"):
            return super().route_groups(logits, spec)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        with self._launch("softmax", f"top {top_k}"):
            return super().route(logits, top_k, normalize)

    def experts(
        self,
        x: Tensor,
        norm: Norm | None,
        gate_up: Weight,
        down: Weight,
        act: Act,
        routing: Routing,
        add: Add | None,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        first = self._launch(norm and norm.weight, gate_up, _activation(act), owner=gate_up)
        with first, self._launch(down, _describe(add)):
            return x.new_empty((1, *x.shape) if add is None else x.shape)

    def custom(self, name: str, run: Callable[[], Tensor]) -> Tensor:
        with self._launch(f"op: {name}"):
            return run()

    @contextmanager
    def _launch(self, *steps: Weight | str | None, owner: Weight | None = None) -> Iterator[None]:
        """Record one launch. A weight stands for its module, and the first one names the block."""
        unknown = Owner(self.block, "weights")
        weights = [step for step in (owner, *steps) if isinstance(step, Tensor)]
        block = self._owners.get(weights[0], unknown).block if weights else self.block
        words = [self._owners.get(s, unknown).name if isinstance(s, Tensor) else s for s in steps]
        self.launches.append(
            Launch(block, " + ".join(w for w in words if w and isinstance(w, str)))
        )
        before, self._inside_launch = self._inside_launch, True
        try:
            yield
        finally:
            self._inside_launch = before


def _activation(act: Act | None) -> str | None:
    if act is None:
        return None
    return act.function if isinstance(act.function, str) else f"silu({act.function:g})"


def _describe(add: Add | None) -> str | None:
    if add is None or (add.residual is None and add.scale == 1):
        return None
    return "scale" if add.residual is None else "add"
