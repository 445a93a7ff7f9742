"""The running softmax that both attention kernels keep, in base 2."""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels import specs
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.common import clip, dot, tanh

FP8_MAX = tl.constexpr(specs.FP8_MAX)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)
"""The running maximum before any key: finite, so that hidden keys weigh 0 and never NaN."""


@triton.jit
def scaled(products: tl.tensor, scale: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = tanh(products * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
    return scores


@triton.jit
def cached(x: tl.tensor, cache: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A key or value as the cache holds it."""
    x = x.to(DTYPE)
    if cache.dtype.element_ty == tl.float8e4nv:
        x = clip(tl.div_rn(x.to(tl.float32), scale), FP8_MAX).to(tl.float8e4nv)
    return x


@triton.jit
def widened(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    return x.to(DTYPE)


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tensor,
    tile: tl.tuple,
    places: tl.tuple,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    RULE: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """Fold one tile of keys into (maximum, total weight, weighted values).

    `places` is the queries' heads and positions (scalars or columns), the keys' positions (a row),
    and where visible keys end. Only a tile on an `EDGE` can reach that end or leave the window.
    """
    SOFT_CAP: tl.constexpr = RULE[0]
    WINDOW: tl.constexpr = RULE[1]
    MASK_BLOCK: tl.constexpr = RULE[2]
    MASK_SIDE: tl.constexpr = RULE[3]
    MASK_PER_HEAD: tl.constexpr = RULE[4]
    top, total, mix = state
    head, position, key, end = places
    k, v = widened(tile[0], q.dtype), widened(tile[1], q.dtype)
    products = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32))
    scores = scaled(products, scale, SOFT_CAP)
    if slopes is not None:
        scores += tl.load(slopes + head) * LOG2_E * (key - position)
    if block_mask is not None:
        line = (head * MASK_PER_HEAD * MASK_SIDE + position // MASK_BLOCK).to(tl.int64) * MASK_SIDE
        visible = tl.load(block_mask + line + tl.minimum(key // MASK_BLOCK, MASK_SIDE - 1))
        scores = tl.where(visible != 0, scores, float("-inf"))
    if EDGE:
        inside = key < end
        if WINDOW is not None:
            inside &= position - key < WINDOW
        scores = tl.where(inside, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    total = total * fade + tl.sum(weights, 1)
    return new_top, total, dot(weights.to(v.dtype), v, mix * fade[:, None])


@triton.jit
def joined(state: tl.tuple, means: tl.tuple, logs: tl.tuple) -> Any:
    """Fold in finished splits, in order: each one's mean, and the logarithm of its total weight."""
    top, total, mix = state
    new_top = top
    for j in tl.static_range(len(logs)):
        new_top = tl.maximum(new_top, logs[j])
    total, mix = total * tl.exp2(top - new_top), mix * tl.exp2(top - new_top)
    for j in tl.static_range(len(logs)):
        total += tl.exp2(logs[j] - new_top)
        mix += tl.exp2(logs[j] - new_top) * means[j].to(tl.float32)
    return new_top, total, mix


@triton.jit
def sunk(state: tl.tuple, sinks: tl.tensor, head: tl.tensor, counts: tl.tensor) -> Any:
    """Fold in the sinks of `head` [lines], where it `counts`: scores that bring no value."""
    top, total, mix = state
    if sinks is not None:
        score = tl.where(counts, tl.load(sinks + head).to(tl.float32) * LOG2_E, float("-inf"))
        new_top = tl.maximum(top, score)
        fade = tl.exp2(top - new_top)
        top, total, mix = new_top, total * fade + tl.exp2(score - new_top), mix * fade[:, None]
    return top, total, mix


@triton.jit
def load_tile(
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> Any:
    """One head's keys and values from position `start`. On an `EDGE`, zeros from `end` on."""
    n, d = tl.arange(0, TILE), tl.arange(0, BLOCK)[None, :]
    if TILE <= PAGE:
        page = tl.load(pages + start // PAGE, mask=start < end, other=0).to(tl.int64)
        at = (page * PAGE + start % PAGE) * SIZE + (n[:, None] * SIZE + d)
    else:
        page = tl.load(pages + (start + n) // PAGE, mask=start + n < end, other=0).to(tl.int64)
        at = (page * PAGE + n % PAGE)[:, None] * SIZE + d
    if EDGE or SIZE != BLOCK:
        written = (start + n[:, None] < end) & (d < SIZE)
        k = tl.load(keys + at, mask=written, other=0.0)
        v = tl.load(values + at, mask=written, other=0.0)
    else:
        k, v = tl.load(keys + at), tl.load(values + at)
    return k, v


def cache_arguments(cache: LayerCache) -> tuple[Any, ...]:
    """A kernel's `keys`, `values`, `head_stride`, `key_scale` and `value_scale`."""
    scales = cache[2:4] if cache.keys.itemsize == 1 else (1, 1)
    return cache.keys, cache.values, cache.keys.stride(0), *map(float, scales)


def rule_arguments(heads: AttentionSpec) -> tuple[Any, ...]:
    """A kernel's `scale`, `slopes`, `block_mask`, `sinks` and `RULE`."""
    mask = heads.block_mask
    side, per_head = (0, 0) if mask is None else (mask.shape[1], int(len(mask) > 1))
    cap = None if heads.soft_cap is None else float(heads.soft_cap)
    window = None if heads.window is None else min(heads.window, 2**30)
    rule = cap, window, heads.block_size, side, per_head
    return float(heads.scale), heads.slopes, mask, heads.sinks, rule
