"""The arguments of a backend's operations, as plain data."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = TypeVar("Ints", int, NDArray[np.int32], Tensor)
Function = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid"]


@dataclass(frozen=True)
class Packed:
    """A quantised matrix [out, in], or a stack of them: `(code - zero) * scale`.

    `codes` is float8_e4m3fn or int8 [..., out, in], or uint8 [..., out, in / 2] with two unsigned
    4-bit codes a byte, the even column in the low half. `scales` (any float) and `zeros` (int8)
    are [..., out, groups]: a group is a whole row, or `group` columns, a power of two from 32 up
    that divides `in`. Without `zeros`, the zero is 8 for 4-bit codes and 0 otherwise. With `order`
    (GPTQ's act-order: int32 [in]; not for stacks), stored column j is the matrix's `order[j]`.

    If `scales` is uint8, this is MXFP4: a code is an E2M1 float, a scale is `2 ** (byte - 127)`
    for a group of 32, and there are no zeros. If it is float8_e4m3fn, this is NVFP4: the same
    codes, a scale of at least zero for a group of 16, and then `row_scales`, fp32 [..., out, 1].
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None
    row_scales: Tensor | None = None

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def kind(self) -> Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]:
        if self.bits == 8:
            return "fp8" if self.codes.is_floating_point() else "int8"
        if self.scales.itemsize > 1:
            return "int4"
        return "mxfp4" if self.scales.dtype == torch.uint8 else "nvfp4"

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        held = self.codes, self.scales, self.zeros, self.order, self.row_scales
        return tuple(tensor for tensor in held if tensor is not None)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def plain(self) -> "Packed":
        """In the layout above. `Backend.arrange` may give a subclass that has another."""
        return self

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """Some rows, or some matrices of a stack."""
        zeros, by_row = (None if x is None else x[index] for x in (self.zeros, self.row_scales))
        return Packed(self.codes[index], self.scales[index], zeros, self.order, by_row)


Weight = Tensor | Packed


class Norm(NamedTuple):
    """`x / rms(x) * (weight + offset) + bias` over the last axis of `weight`.

    A centered norm subtracts the mean first.
    """

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool = False
    offset: float = 0.0


class Act(NamedTuple):
    """`f(x)`, or gated: `f(min(gate, limit)) * (clamp(up, ±limit) + up_offset)`.

    A gated input holds all the gate columns, then all the up columns. A number in place of the
    function's name stands for `x * sigmoid(number * x)`. With `limit_after`, the first factor is
    `min(f(gate), limit)`. With `soft_caps`, it is `cap(gate) * sigmoid(gate)`, and `up` is capped.
    """

    function: Function | float
    gated: bool = False
    limit: float | None = None
    up_offset: float = 0.0
    limit_after: bool = False
    soft_caps: tuple[float, float] | None = None


class LoraUpdate(NamedTuple):
    """`low @ up.T`, to add to a projection. `low` comes from `Backend.lora_shrink`."""

    low: Tensor
    up: Tensor


class Add(NamedTuple):
    """A residual add: `residual + scale * branch`."""

    residual: Tensor | None = None
    scale: float = 1.0


class Routing(NamedTuple):
    """Each row's experts: `ids` (int32, distinct in a row) and `weights` (fp32), both [rows, k]."""

    ids: Tensor
    weights: Tensor


class PartialRouting(Routing):
    """Routing under expert parallelism: another rank's expert has the id -1 and the weight 0."""


class TopK(NamedTuple):
    """How an indexer chooses keys: the `top_k` best blocks of `block`, for each of its heads.

    With `keep_tail`, a query's own block is no candidate until it is complete, but always chosen.
    """

    top_k: int
    block: int = 1
    heads: int = 1
    keep_tail: bool = False

    @property
    def columns(self) -> int:
        return self.top_k + self.keep_tail

    def candidates(self, length: Ints) -> Ints:
        """The blocks that compete, for the last query of so many tokens."""
        return length // self.block if self.keep_tail else cdiv(length, self.block)


class ChosenKeys(NamedTuple):
    """The blocks of keys that each query attends to, as far as they are causal.

    `ids` is int32 [rows, KV heads or 1, rule.columns]: blocks in ascending order, and then -1.
    """

    ids: Tensor
    rule: TopK


class Paged(NamedTuple):
    """A `TokenCache` as a kernel reads it. The indices are int32, on the device.

    A row may read the entries below `lengths[row] // every`. Entry `j` is that of the position
    `t = (j + 1) * every - 1`, and lies at
    `pool[pages[page_starts[row] + t // page_size], t % page_size // every]`.
    """

    pool: Tensor
    """[pages, entries in a page, width]. A page is contiguous, but `stride(0)` may be larger."""
    pages: Tensor
    page_starts: Tensor
    """[rows]: equal only for rows of one sequence, which follow one another."""
    lengths: Tensor
    """[rows]: the row's position plus one, or 0 for a padding row."""
    page_size: int
    every: int
    prefills: bool
    """Whether a sequence may have several rows."""
    deterministic: bool = False
    """If set, so is `prefills`, and a row's result must be bitwise the same in any batch."""


@dataclass(frozen=True)
class AttentionSpec:
    """Attention's sizes, and how it scores a key.

    A score is `q·k * scale`, then soft-capped, then `+ slope * (key - query position)`, then
    `+ distance_bias[row, head, query - key position]` as far as that reaches. A query
    sees keys up to its own position, within `window` (itself included), where
    `block_mask[head, query // block_size, key // block_size]` is set. A sink, [heads] or
    [rows, heads], is one more score in the softmax, with a value of zero.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    block_mask: Tensor | None = None
    block_size: int = 1
    sinks: Tensor | None = None
    distance_bias: Tensor | None = None
    value_dim: int | None = None
    """If it is not `head_dim`."""
    chosen: ChosenKeys | None = None
    """If set, a query sees only these keys. There is then no window, bias or block mask."""

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def has_row_sinks(self) -> bool:
        return self.sinks is not None and self.sinks.ndim == 2

    def of_rows(self, rows: slice) -> "AttentionSpec":
        """For some of the step's rows."""
        sinks, bias = self.sinks, self.distance_bias
        if self.chosen is not None:
            return replace(self, chosen=self.chosen._replace(ids=self.chosen.ids[rows]))
        if bias is None and not self.has_row_sinks:
            return self
        sinks = sinks[rows] if sinks is not None and self.has_row_sinks else sinks
        return replace(self, sinks=sinks, distance_bias=None if bias is None else bias[rows])


class QKPrep(NamedTuple):
    """What happens to the projected q, k and v before attention: norms, `clip`, then RoPE.

    A norm's weight is [head_dim] or [heads, head_dim] to norm each head, or [heads * head_dim] to
    norm them together. `rotation` is RoPE's table, fp32 [rows, rotary width]: cosines, then sines.
    `query_scale` is fp32 [rows]. With `v_norm_eps`, each head's value first gets an RMS norm
    without a weight.

    `parts` is what was projected. With "qk", the values are the keys as they were projected.
    With "q", another layer has already stored this step's keys and values, and none are written.
    """

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    clip: float | None = None
    rotation: Tensor | None = None
    interleaved: bool = False
    query_scale: Tensor | None = None
    v_norm_eps: float | None = None
    parts: Literal["qkv", "qk", "q"] = "qkv"


class LayerCache(NamedTuple):
    """One layer's KV cache: keys and values, each [kv_heads, slots, its head size].

    Both have the same strides. Where head sizes differ, slots are further apart than a head is
    wide. A float8_e4m3fn cache holds each value divided by its scale, clamped to ±`FP8_MAX`.
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0
    table: int = 0
    """Its KV cache group: which of a request's page tables it uses."""


class Latent(NamedTuple):
    """MLA. A query is [NoPE | RoPE] for each head, and `kv` is [latent | RoPE] for all of them.

    `weight` is `kv_b`, [heads * (nope_dim + v_dim), rank]: for each head, W_UK, which makes its
    key's NoPE part from `norm(latent)`, then W_UV, which makes its value. `lora` is a LoRA's
    (A, B), whose product adds to it. `rotation` and `query_scale` are as in `QKPrep`, and `window`
    and `sinks` as in `AttentionSpec`. Without a `rotation`, the RoPE parts are used as they are.
    `gate` multiplies the result: [rows, heads * v_dim], or [rows, heads] for whole heads.

    The cache's keys are [1, slots, rank + rope_dim], and it has no values.
    """

    heads: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    scale: float
    norm: Norm
    rotation: Tensor | None
    interleaved: bool
    weight: Weight
    lora: tuple[Tensor, Tensor] | None = None
    window: int | None = None
    sinks: Tensor | None = None
    query_scale: Tensor | None = None
    gate: Tensor | None = None
    chosen: ChosenKeys | None = None

    @property
    def rank(self) -> int:
        return self.weight.shape[1]


class Convolution(NamedTuple):
    """`act(bias + sum of weight[:, 0, j] * x[t - taps + 1 + j])`, each channel alone.

    `weight` is [channels, 1, taps], and the state is the last inputs, [taps - 1, channels]. A
    gated input is [before | after | x], and the result is `after * convolved(before * x)`.
    """

    weight: Tensor
    bias: Tensor | None = None
    act: Act | None = None
    gated: bool = False


class DeltaRule(NamedTuple):
    """The gated delta rule. Each value head has a state S, fp32 [key size, value size].

    With q and k scaled to length one, a token does `S *= exp(-exp(a_log) * softplus(a + dt_bias))`,
    then `S += outer(k, sigmoid(b) * (v - k @ S))`, and gives `norm(q @ S / sqrt(key size))` times
    `gate(z)`. Consecutive value heads share a head of q and k.
    """

    key_heads: int
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    gate: Function | float = "silu"


class Groups(NamedTuple):
    """Grouped top-k. Experts score `sigmoid(logit) + bias`, a group the sum of its best two.

    The best `top_k` experts of the best `top_groups` groups are chosen. Their weights are the bare
    sigmoids, rescaled to sum to one if asked, times `scale`. `bias` is fp32 [experts].
    """

    bias: Tensor
    top_k: int
    groups: int
    top_groups: int
    normalize: bool
    scale: float


class SamplingBatch(NamedTuple):
    """How to pick each row's token. Every field has one entry per row.

    Temperature 0 is greedy; `top_k` 0, `top_p` 1 and `min_p` 0 keep everything. The noise depends
    on `seed_low`, `seed_high` and `position` alone, so no row's token depends on the batch.
    """

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seed_low: Tensor
    seed_high: Tensor
    position: Tensor


class LogitEdits(NamedTuple):
    """Bias, penalties and a token bitmask for each row. An index of -1 stands for none.

    The fields up to `frequency_penalty` have one entry per row, and may have spare ones.
    """

    count_slot: Tensor
    bias_slot: Tensor
    mask_row: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    unread: Tensor
    """[depth, rows] indices into `sampled`: generated tokens that `counts` does not have yet."""
    sampled: Tensor
    counts: Tensor | None
    """Int32 [slots, vocab]: 2 for each time that a token was generated, + 1 if in the prompt."""
    biases: Tensor | None
    """Float32 [slots, vocab]."""
    bitmask: Tensor
    """Int32 [mask rows, vocab / 32]: token t is allowed if bit t % 32 of word t // 32 is set."""


MXFP4_GROUP, NVFP4_GROUP = 32, 16
FP8_MAX = 448.0
MIN_AMAX = 1e-12
"""The floor of an FP8 activation's range, so that a row of zeros has a scale."""

NO_TOKEN = -1
"""Sampled from a row that holds NaN or +inf, or nothing but -inf."""


def cdiv(size: Ints, block: int) -> Ints:
    """Ceiling division. Kernels use `triton.cdiv` for constants and `tl.cdiv` otherwise."""
    return -(-size // block)
