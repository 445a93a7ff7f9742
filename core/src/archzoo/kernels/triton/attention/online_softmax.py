"""FlashAttention's online softmax in base 2, and KV cache access, for all attention kernels.

Its state is (row_max, row_sum, acc). LSE is the log-sum-exp of a row's scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from archzoo.kernels import specs
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.common import clip, dot, tanh
from archzoo.kernels.triton.gpu import next_power_of_2

FP8_MAX = tl.constexpr(specs.FP8_MAX)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)
"""The running maximum before any key: finite, so that a masked key's weight is 0 and not NaN."""


@triton.jit
def find_tile(
    tile: tl.tensor,
    s: tl.tensor,
    included: tl.tensor,
    starts: tl.tensor,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """Which of the ragged ranges `s` a tile lies in, and its index there, counted from the end.

    Each element of a range has `LINES` lines, and a tile has `BLOCK`.
    """
    sizes = tl.load(starts + s + 1, included, 0) - tl.load(starts + s, included, 0)
    tile_ends = tl.cumsum(tl.cdiv(sizes * LINES, BLOCK))
    index = tl.sum((tile_ends <= tile).to(tl.int32))
    return index, tl.sum(tl.where(s == index, tile_ends, 0)) - 1 - tile


@triton.jit
def scale_scores(products: tl.tensor, scale: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = tanh(products * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
    return scores


@triton.jit
def to_cache(x: tl.tensor, cache: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A key or value in the KV cache's dtype."""
    x = x.to(DTYPE)
    if cache.dtype.element_ty == tl.float8e4nv:
        x = clip(tl.div_rn(x.to(tl.float32), scale), FP8_MAX).to(tl.float8e4nv)
    return x


@triton.jit
def upcast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(DTYPE)


@triton.jit
def attend_tile(
    state: tl.tuple,
    q: tl.tensor,
    tile: tl.tuple,
    positions: tl.tuple,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    distance_bias: tl.tensor,
    SCORING: tl.constexpr,
    MASKED: tl.constexpr,
) -> Any:
    """Update the online softmax's state with one tile of keys and values.

    `positions` is the queries' output rows, heads and positions (scalars or columns), the keys'
    positions (a row), and where visible keys end. Only a `MASKED` tile may pass that end or leave
    the window.
    """
    SOFT_CAP: tl.constexpr = SCORING[0]
    WINDOW: tl.constexpr = SCORING[1]
    MASK_BLOCK: tl.constexpr = SCORING[2]
    MASK_SIDE: tl.constexpr = SCORING[3]
    MASK_PER_HEAD: tl.constexpr = SCORING[4]
    EXTENT: tl.constexpr = SCORING[5]
    row_max, row_sum, acc = state
    out_row, head, position, key, end = positions
    k, v = upcast(tile[0], q.dtype), upcast(tile[1], q.dtype)
    products = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    scores = scale_scores(products, scale, SOFT_CAP)
    if slopes is not None:
        scores += tl.load(slopes + head) * LOG2_E * (key - position)
    if distance_bias is not None:
        distance = position - key
        biases = distance_bias + out_row.to(tl.int64) * EXTENT + distance
        near = (distance >= 0) & (distance < EXTENT)
        scores += tl.load(biases, mask=near, other=0.0).to(tl.float32) * LOG2_E
    if block_mask is not None:
        mask_row = (head * MASK_PER_HEAD * MASK_SIDE + position // MASK_BLOCK).to(
            tl.int64
        ) * MASK_SIDE
        visible = tl.load(block_mask + mask_row + tl.minimum(key // MASK_BLOCK, MASK_SIDE - 1))
        scores = tl.where(visible != 0, scores, float("-inf"))
    if MASKED:
        inside = key < end
        if WINDOW is not None:
            inside &= position - key < WINDOW
        scores = tl.where(inside, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    return new_max, row_sum, dot(weights.to(v.dtype), v, acc * rescale[:, None])


@triton.jit
def merge_splits(state: tl.tuple, partials: tl.tuple, lses: tl.tuple) -> Any:
    """Update the state with finished splits, in order, from each one's output and LSE."""
    row_max, row_sum, acc = state
    new_max = row_max
    for j in tl.static_range(len(lses)):
        new_max = tl.maximum(new_max, lses[j])
    row_sum, acc = row_sum * tl.exp2(row_max - new_max), acc * tl.exp2(row_max - new_max)
    for j in tl.static_range(len(lses)):
        row_sum += tl.exp2(lses[j] - new_max)
        acc += tl.exp2(lses[j] - new_max) * partials[j].to(tl.float32)
    return new_max, row_sum, acc


@triton.jit
def add_sinks(state: tl.tuple, sinks: tl.tensor, index: tl.tensor, include: tl.tensor) -> Any:
    """Where `include` is set, add the attention sinks at `index`: scores with a value of zero."""
    row_max, row_sum, acc = state
    if sinks is not None:
        score = tl.where(include, tl.load(sinks + index).to(tl.float32) * LOG2_E, float("-inf"))
        new_max = tl.maximum(row_max, score)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.exp2(score - new_max)
        acc = acc * rescale[:, None]
    return row_max, row_sum, acc


@triton.jit
def load_tile(
    keys: tl.tensor,
    values: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DIMS: tl.constexpr,
    MASKED: tl.constexpr,
) -> Any:
    """One head's keys and values from position `start`. If `MASKED`, zeros from `end` on."""
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    n, d, e = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    if BLOCK_N <= PAGE_SIZE:
        page = tl.load(pages + start // PAGE_SIZE, mask=start < end, other=0).to(tl.int64)
        first, rows = (page * PAGE_SIZE + start % PAGE_SIZE) * SLOT_STRIDE, n[:, None] * SLOT_STRIDE
        k_at, v_at = first + (rows + d), first + (rows + e)
    else:
        page = tl.load(pages + (start + n) // PAGE_SIZE, mask=start + n < end, other=0).to(tl.int64)
        rows = (page * PAGE_SIZE + n % PAGE_SIZE)[:, None] * SLOT_STRIDE
        k_at, v_at = rows + d, rows + e
    if MASKED or (HEAD_DIM != BLOCK_D or V_DIM != BLOCK_V):
        written = start + n[:, None] < end
        k = tl.load(keys + k_at, mask=written & (d < HEAD_DIM), other=0.0)
        v = tl.load(values + v_at, mask=written & (e < V_DIM), other=0.0)
    else:
        k, v = tl.load(keys + k_at), tl.load(values + v_at)
    return k, v


class Dims(NamedTuple):
    """The size of keys and of values, each as it is and padded. As a tuple, a kernel's `DIMS`."""

    head_dim: int
    block_d: int
    v_dim: int
    block_v: int

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Dims":
        block_d, block_v = (max(next_power_of_2(size), 16) for size in (spec.head_dim, spec.v_dim))
        return cls(spec.head_dim, block_d, spec.v_dim, block_v)

    @property
    def widest(self) -> int:
        return max(self.block_d, self.block_v)


def cache_arguments(cache: LayerCache) -> tuple[Any, ...]:
    """A kernel's `keys`, `values`, `head_stride`, `key_scale` and `value_scale`."""
    scales = cache[2:4] if cache.keys.itemsize == 1 else (1, 1)
    return cache.keys, cache.values, cache.keys.stride(0), *map(float, scales)


def scoring_arguments(spec: AttentionSpec) -> tuple[Any, ...]:
    """A kernel's `scale`, `slopes`, `block_mask`, `sinks`, `distance_bias` and `SCORING`."""
    mask = spec.block_mask
    side, per_head = (0, 0) if mask is None else (mask.shape[1], int(len(mask) > 1))
    cap = None if spec.soft_cap is None else float(spec.soft_cap)
    window = None if spec.window is None else min(spec.window, 2**30)
    extent = 0 if spec.distance_bias is None else spec.distance_bias.shape[-1]
    scoring = cap, window, spec.block_size, side, per_head, extent, spec.has_row_sinks
    return float(spec.scale), spec.slopes, mask, spec.sinks, spec.distance_bias, scoring
