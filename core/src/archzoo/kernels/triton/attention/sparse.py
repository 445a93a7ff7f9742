"""Attention over the keys that an indexer chose, for GQA and for MLA.

Each query has keys of its own, so a tile is one token's heads, in decode and prefill alike.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    add_sinks,
    cache_arguments,
    scale_scores,
    upcast,
)
from archzoo.kernels.triton.attention.split_kv import SplitResults, merge, store_split
from archzoo.kernels.triton.common import dot, load_upto, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2

MAX_SPLITS = 32


@triton.jit
def _slots(at: tl.tensor, where: tl.tuple, KEY_BLOCK: tl.constexpr, PAGE_SIZE: tl.constexpr) -> Any:
    """The slots of these chosen keys. Past the last they repeat it, so no load needs a mask."""
    chosen, pages, count = where
    at = tl.minimum(at, count - 1)
    position = tl.load(chosen + at // KEY_BLOCK) * KEY_BLOCK + at % KEY_BLOCK
    return tl.load(pages + position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE


@triton.jit(do_not_specialize=["splits"])
def _sparse(
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    row_lengths: tl.tensor,
    row_page_starts: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    SOFT_CAP: tl.constexpr,
    RULE: tl.constexpr,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K_DIM: tl.constexpr,
    EXTRA_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one row, `BLOCK_H` of one KV head's query heads, and one KV split.

    A key has `K_DIM + EXTRA_DIM` columns. Without `values`, its first `K_DIM` are the value too.
    """
    TOP_K: tl.constexpr = RULE[0]
    KEY_BLOCK: tl.constexpr = RULE[1]
    KEEP_TAIL: tl.constexpr = RULE[2]
    BLOCK_K: tl.constexpr = max(triton.next_power_of_2(K_DIM), 16)
    BLOCK_E: tl.constexpr = max(triton.next_power_of_2(EXTRA_DIM), 16)
    BLOCK_V: tl.constexpr = max(triton.next_power_of_2(V_DIM), 16)
    GROUP_TILES: tl.constexpr = triton.cdiv(GROUP, BLOCK_H)
    ROW_TILES: tl.constexpr = HEADS // GROUP * GROUP_TILES
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row, tile = (tl.program_id(0) // ROW_TILES).to(tl.int64), tl.program_id(0) % ROW_TILES
    kv_head, split = (tile // GROUP_TILES).to(tl.int64), tl.program_id(1)
    length = tl.load(row_lengths + row)
    if length == 0:
        return
    chosen += row * STRIDES[0] + kv_head * STRIDES[1]
    if KEEP_TAIL:
        count = tl.minimum(length // KEY_BLOCK, TOP_K) * KEY_BLOCK + length % KEY_BLOCK
    else:  # only the last of the chosen blocks can be incomplete
        whole = tl.minimum(tl.cdiv(length, KEY_BLOCK), TOP_K) - 1
        last = tl.load(chosen + whole) * KEY_BLOCK
        count = whole * KEY_BLOCK + tl.minimum(length - last, KEY_BLOCK)
    split_size = tl.cdiv(tl.cdiv(count, BLOCK_N), splits) * BLOCK_N
    start, end = split * split_size, tl.minimum((split + 1) * split_size, count)
    if start >= count:
        return

    member, n = tile % GROUP_TILES * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_N)
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    live, out_row = member[:, None] < GROUP, row * HEADS + head[:, None]
    d, e = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_E)[None, :]
    queries += out_row * (K_DIM + EXTRA_DIM)
    q = load_upto(queries + d, d, K_DIM, BLOCK_K)
    if EXTRA_DIM > 0:
        q_extra = load_upto(queries + K_DIM + e, e, EXTRA_DIM, BLOCK_E)
    row_max, row_sum = tl.full((BLOCK_H,), LOWEST, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    acc = tl.zeros((BLOCK_H, BLOCK_V), tl.float32)
    where = chosen, pages + tl.load(row_page_starts + row), count
    # The slots are read an iteration ahead, or they would take two of the pipeline's stages.
    ahead = _slots(start + n, where, KEY_BLOCK, PAGE_SIZE)
    for at in range(start, end, BLOCK_N):
        slot = ahead.to(tl.int64)[:, None]
        ahead = _slots(at + BLOCK_N + n, where, KEY_BLOCK, PAGE_SIZE)
        offset = kv_head * head_stride + slot * STRIDES[2]
        key = keys + offset
        k = upcast(load_upto(key + d, d, K_DIM, BLOCK_K), q.dtype)
        zeros = tl.zeros((BLOCK_H, BLOCK_N), tl.float32)
        products = dot(q, tl.trans(k), zeros) * key_scale
        if EXTRA_DIM > 0:
            k_extra = upcast(load_upto(key + K_DIM + e, e, EXTRA_DIM, BLOCK_E), q.dtype)
            products += dot(q_extra, tl.trans(k_extra), zeros) * key_scale
        if values is None:
            v = k
        else:
            c = tl.arange(0, BLOCK_V)[None, :]
            v = upcast(load_upto(values + offset + c, c, V_DIM, BLOCK_V), q.dtype)
        scores = scale_scores(products, scale, SOFT_CAP)
        if at + BLOCK_N > end:  # as in `mla.py`, the branch also hides the chained dots
            scores = tl.where(at + n[None, :] < end, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])

    state = add_sinks((row_max, row_sum, acc), sinks, head, split == 0)
    parts, location = (partials, lses, counts), (out_row, split, tl.cdiv(count, split_size), splits)
    store_split(state, value_scale, out + out_row * STRIDES[3], parts, location, live, V_DIM)


def attend(
    gpu: Gpu, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    """Write `out` [rows, heads, value size], whose heads may lie further apart.

    A cache without values is MLA's: a key's leading columns are its value. Then `out` may be the
    queries' own leading columns.
    """
    assert spec.chosen is not None
    (ids, rule), (rows, heads, v_dim) = spec.chosen, out.shape
    latent, group = not cache.values.shape[-1], heads // spec.kv_heads
    block_h, block_n, warps, stages = _tiling(gpu, queries, group, v_dim, latent)
    programs = rows * spec.kv_heads * cdiv(group, block_h)
    most = 1 if gpu.batch_invariant else min(cdiv(rule.columns * rule.block, block_n), MAX_SPLITS)
    splits = clamp(gpu.sm_count * (8 // warps) // next_power_of_2(programs), 1, most)
    parts = SplitResults.empty(queries, rows * heads, splits, v_dim)
    keys, values, *stride_and_scales = cache_arguments(cache)
    page_starts, lengths = batch.by_row()
    by_head = ids.stride(1) * (ids.shape[1] > 1)
    gpu.launch(
        _sparse,
        (programs, splits),
        *(queries, out, keys, None if latent else values, *stride_and_scales, *parts),
        *(ids, lengths, page_starts, batch.device.pages, spec.sinks, splits, float(spec.scale)),
        SOFT_CAP=None if spec.soft_cap is None else float(spec.soft_cap),
        RULE=(rule.top_k, rule.block, rule.keep_tail),
        STRIDES=(ids.stride(0), by_head, keys.stride(1), out.stride(1)),
        HEADS=heads,
        GROUP=group,
        K_DIM=v_dim if latent else spec.head_dim,
        EXTRA_DIM=spec.head_dim - v_dim if latent else 0,
        V_DIM=v_dim,
        PAGE_SIZE=batch.page_size,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        num_warps=warps,
        num_stages=stages,
    )
    merge(gpu, parts, out, out.stride(1))


def _tiling(gpu: Gpu, queries: Tensor, group: int, v_dim: int, latent: bool) -> tuple[int, ...]:
    """`BLOCK_H`, `BLOCK_N`, warps and stages. A few rows take small tiles, to use more SMs."""
    rows, head_dim = len(queries), max(queries.shape[2], v_dim)
    if queries.itemsize > 2:
        return 16, 16, 4, 1
    if gpu.large_tiles and group > 32 and (rows > 2 or gpu.batch_invariant):
        return 64, 32, 8, 3 if gpu.capability == 90 and head_dim <= 576 and latent else 2
    return 16, 64 if head_dim <= 128 else 32, 4, 3 if gpu.large_tiles else 1 + (head_dim <= 256)
