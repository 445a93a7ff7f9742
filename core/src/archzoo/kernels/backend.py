"""The backend interface: every operation that layers and the runner ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from archzoo.kernels.batch import Batch, Shape
from archzoo.kernels.specs import (
    Act,
    Add,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Groups,
    Latent,
    LayerCache,
    LogitEdits,
    LoraUpdate,
    Norm,
    Packed,
    QKPrep,
    Routing,
    SamplingBatch,
    TopK,
    Weight,
)


class Backend(ABC):
    """Activations are contiguous [rows, width]; weights are [out, in]. No input is overwritten.

    `reference.backend.TorchBackend` defines what each operation computes.
    """

    name: str
    deterministic = False
    """Whether it is batch-invariant: a row's result is bitwise the same whatever the other rows."""
    runs_kernels = False
    """Whether a plugin's `Op` may run its own kernel."""
    fp8_activations = False
    """Whether the inputs of FP8 weights are quantised too."""
    cascades = False
    """Whether it has cascade attention, for steps whose shape says `cascade`."""

    def transposes(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether weights [out, in] are best stored column-major, as a CPU's BLAS prefers."""
        return False

    def arrange(self, weight: Packed, dtype: torch.dtype) -> Packed:
        """A loaded projection's packed weight, in the layout that this backend reads fastest."""
        return weight

    def without_autograd(self) -> AbstractContextManager[object]:
        """A context for a forward pass in which no user code runs, so nothing needs autograd."""
        return nullcontext()

    def captures(self, shape: Shape) -> bool:
        """Whether such a step reads only device tensors, so that a CUDA graph can replay it."""
        return False

    def precompile(self, steps: Callable[[], None]) -> None:  # noqa: B027
        """Compile the kernels of these steps in parallel. They may run, on dummy values."""

    def prepare(self, batch: Batch) -> None:  # noqa: B027
        """Host-side planning before a step runs or is replayed."""

    def fuses(self, rows: int) -> bool:
        """Whether, at this many rows, norms and residual adds are fused into the projections."""
        return rows == 1

    def input_group(self, rows: int, weight: Weight) -> int | None:
        """The group size of a matmul's FP8 inputs, or None if they are not quantised.

        A single row is not, since its matmul is bound by memory bandwidth. Nor are the inputs of
        the head and of routers, whose results are fp32.
        """
        if (
            self.fp8_activations
            and rows > 1
            and isinstance(weight, Packed)
            and weight.kind == "fp8"
        ):
            return weight.group
        return None

    def custom(self, name: str, run: Callable[[], Tensor]) -> Tensor:
        """Run a plugin's own `Op`."""
        return run()

    @abstractmethod
    def resolve_tokens(self, tokens: Tensor, sampled: Tensor) -> Tensor:
        """Token ids, where `-1 - i` stands for `sampled[i]`, which the host has yet to read."""

    @abstractmethod
    def embed(
        self, ids: Tensor, table: Weight, scale: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`table[ids] * scale`. A quantised table is dequantised to `dtype`."""

    @abstractmethod
    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        """An input projection: `act(norm(x) @ weight.T + bias)`, in fp32 if asked.

        If it is asked, the weight and the bias may be fp32 too, whatever `x` is.
        """

    @abstractmethod
    def activate(self, x: Tensor, act: Act) -> Tensor:
        """An activation on its own."""

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """`x * y`, as for a gate. `y` may have any strides, and any shape that broadcasts."""
        return x * y

    @abstractmethod
    def out_proj(self, x: Tensor, weight: Weight, bias: Tensor | None, add: Add | None) -> Tensor:
        """An output projection, followed by the residual `add`.

        With no `add`, the result is split-K partial sums [parts, rows, out], for `add_norm`.
        """

    def lora_shrink(
        self, x: Tensor, down: Tensor, norm: Norm | None, foreign: Tensor | None
    ) -> Tensor:
        """`norm(x) @ down.T`, but zero where `foreign` [rows, rank] says another adapter's."""
        low = self.in_proj(x, down, norm=norm)
        return low if foreign is None else low.masked_fill_(foreign, 0)

    def lora_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        norm: Norm | None,
        act: Act | None,
        update: LoraUpdate,
        split: bool,
    ) -> Tensor:
        """`in_proj` with `update` added before `act`, as [parts, rows, out].

        Only with `split`, which excludes `act`, may there be several split-K partial sums.
        """
        y = self.out_proj(*update, None, Add(self.in_proj(x, weight, bias, norm)))
        return (y if act is None else self.activate(y, act))[None]

    @abstractmethod
    def add_norm(
        self,
        parts: Tensor,
        dtype: torch.dtype,
        branch_norm: Norm | None,
        add: Add,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Fused residual add and norm: `h = add(branch_norm(sum of parts))`, and `norm(h)`."""

    @abstractmethod
    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        """RoPE's cosines then sines, in fp32, from frequencies [pairs] or [rows, pairs]."""

    @abstractmethod
    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Apply `prep`, write k and v to the KV cache, and attend: [rows, heads * v_dim]."""

    @abstractmethod
    def latent_attention(
        self, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """As `attention`, for MLA: [rows, heads * value size]."""

    @abstractmethod
    def store_rows(self, x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
        """Write the rows that end a group of `every` tokens to a paged pool, as in `Paged`."""

    @abstractmethod
    def top_keys(self, scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
        """Write `ChosenKeys.ids` from fp32 scores [rows, heads, at least the candidates].

        `lengths` is as in `Paged`. Of equal scores, the earlier wins.
        """

    @abstractmethod
    def convolve(self, x: Tensor, spec: Convolution, state: Tensor, batch: Batch) -> Tensor:
        """A short causal convolution, whose `state` is each sequence's latest inputs."""

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule, and its norm gated by `z`."""

    @abstractmethod
    def route_groups(self, logits: Tensor, spec: Groups) -> Routing:
        """Grouped top-k routing: sigmoid scores, and the best experts of the best groups."""

    @abstractmethod
    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        """Softmax over all experts, then the best `top_k`, rescaled to sum to one if asked."""

    @abstractmethod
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
        """Fused MoE: each row's weighted sum of gated MLPs on `norm(x)`, ending as `out_proj` does.

        `biases` are those of `gate_up` and of `down`, each [experts, outputs]. An expert id of -1
        is another rank's, and adds nothing here.
        """

    @abstractmethod
    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        """Apply the bias, the penalties and the bitmask, in that order, to fp32 logits."""

    @abstractmethod
    def sample(self, logits: Tensor, draw: SamplingBatch, truncate: bool, out: Tensor) -> None:
        """Write each row's token to `out`. Top-k, top-p and min-p count only with `truncate`."""
