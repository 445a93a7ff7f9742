"""Pooling groups of tokens, and attention over a window and the pooled entries."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Paged, StateBatch, launch
from archzoo.layers.triton import load_sequence, pdl_sync
from archzoo_deepseek import compressed
from archzoo_deepseek.kernels import common
from archzoo_deepseek.kernels.common import dot, entries, padded

_EMPTY = tl.constexpr(compressed.EMPTY)


@triton.jit
def _absorb(
    weight: tl.tensor,
    mean: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    given: tl.tensor,
    WIDTH: tl.constexpr,
) -> Any:
    """Update a weighted mean, and the log of its total weight, with the `given` rows of a tile."""
    values = tl.load(x, mask=given, other=0.0).to(tl.float32)
    logits = tl.load(x + WIDTH, mask=given, other=0.0).to(tl.float32) + bias
    logits = tl.where(given, logits, float("-inf"))
    top = tl.maximum(weight, tl.max(logits, 0))
    old, shares = tl.exp(weight - top), tl.exp(logits - top[None, :])
    total = old + tl.sum(shares, 0)
    return top + tl.log(total), (old * mean + tl.sum(shares * values, 0)) / total


@triton.jit
def _pool(
    x: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    indices: tl.tuple,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_D` channels of one sequence, a group at a time."""
    WIDTH: tl.constexpr = HALVES * SIZE
    SLOT: tl.constexpr = (1 + 2 * HALVES) * SIZE
    pdl_sync(PDL)
    sequence, first_channel = tl.program_id(0), tl.program_id(1) * BLOCK_D
    first, end, source, target = load_sequence(indices, sequence)
    if first == end:
        return
    p, d = (
        tl.arange(0, triton.next_power_of_2(RATE))[:, None],
        first_channel + tl.arange(0, BLOCK_D),
    )
    state, inside = pool + source * SLOT, (p < RATE) & (d[None, :] < SIZE)
    begun = tl.load(state + first_channel, mask=source >= 0, other=0.0).to(tl.int32)
    place, resumes = tl.maximum(begun - 1, 0), (begun > 0) & (d < SIZE)
    weight = tl.load(state + SLOT - 2 * SIZE + d, mask=resumes, other=_EMPTY)
    mean = tl.load(state + SLOT - SIZE + d, mask=resumes, other=0.0)
    next_weight = tl.load(state + SIZE + d, mask=resumes & (HALVES > 1), other=_EMPTY)
    next_mean = tl.load(state + 2 * SIZE + d, mask=resumes & (HALVES > 1), other=0.0)
    own_bias = tl.load(bias + p * WIDTH + WIDTH - SIZE + d[None, :], mask=inside, other=0.0)
    next_bias = tl.load(bias + p * WIDTH + d[None, :], mask=inside, other=0.0)
    for start in tl.range(first - place, end, RATE, num_stages=3):
        row = start + p
        given, at = inside & (row >= first) & (row < end), x + row * (2 * WIDTH) + d[None, :]
        weight, mean = _absorb(weight, mean, at + WIDTH - SIZE, own_bias, given, WIDTH)
        if HALVES > 1:
            next_weight, next_mean = _absorb(next_weight, next_mean, at, next_bias, given, WIDTH)
        pooled = tl.where(p == RATE - 1, mean[None, :], 0.0)
        tl.store(out + row * SIZE + d[None, :], pooled, mask=given)
        done = start + RATE <= end
        weight, mean = tl.where(done, next_weight, weight), tl.where(done, next_mean, mean)
        next_weight, next_mean = tl.where(done, _EMPTY, next_weight), tl.where(done, 0.0, next_mean)
    tl.debug_barrier()  # every thread has read the state, which may be in the same slot
    state, kept = pool + target * SLOT + d, (target >= 0) & (d < SIZE)
    tl.store(state, ((place + end - first) % RATE + 1).to(tl.float32), mask=kept)
    tl.store(state + SLOT - 2 * SIZE, weight, mask=kept)
    tl.store(state + SLOT - SIZE, mean, mask=kept)
    if HALVES > 1:
        tl.store(state + SIZE, next_weight, mask=kept)
        tl.store(state + 2 * SIZE, next_mean, mask=kept)


def pool_groups(x: Tensor, bias: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
    size, rate = pool.shape[2], len(bias)
    out, block_d = x.new_empty(len(x), size), 32 if rate <= 16 else 16
    launch(
        _pool,
        (len(batch.states_in), triton.cdiv(size, block_d)),
        *(x, bias, pool, out, batch.indices),
        SIZE=size,
        RATE=rate,
        HALVES=bias.shape[1] // size,
        BLOCK_D=block_d,
        num_warps=1 if rate <= 16 else 4,
    )
    return out


@triton.jit
def _keys(at: tl.tensor, where: tl.tuple, GEOMETRY: tl.constexpr, POOLED: tl.constexpr) -> Any:
    """Pointers to a row's keys: the window's, then pooled ones, and then the last again."""
    recent, recent_pages, pooled, pooled_pages, chosen, length, near, count = where
    at = tl.minimum(at, count - 1)
    keys = entries(recent, recent_pages, length - 1 - tl.minimum(at, near - 1), GEOMETRY)
    if POOLED is not None:
        j = tl.maximum(at - near, 0)
        if chosen is not None:
            j = tl.load(chosen + j)
        # A sequence without a pooled entry has no page to look up either.
        keys = tl.where(at < near, keys, entries(pooled, pooled_pages, j, POOLED, at >= near))
    return keys


@triton.jit(do_not_specialize=["splits"])
def _attend(
    q: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lses: tl.tensor,
    splits: tl.tensor,
    recent: tl.tensor,
    pages: tl.tensor,
    recent_starts: tl.tensor,
    lengths: tl.tensor,
    pooled: tl.tensor,
    pooled_starts: tl.tensor,
    chosen: tl.tensor,
    GEOMETRY: tl.constexpr,
    POOLED: tl.constexpr,
    WINDOW: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOSEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one row, `BLOCK_H` heads and one split. `out` is [rows, heads, splits, D]."""
    DIM: tl.constexpr = GEOMETRY[1]
    pdl_sync(PDL)
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(2)
    length = tl.load(lengths + row)
    if length == 0:
        return
    near = tl.minimum(length, WINDOW)
    count, pooled_pages, ids = near, pages, chosen
    if POOLED is not None:
        pooled_pages += tl.load(pooled_starts + row)
        count += length // POOLED[3]
    if chosen is not None:
        count, ids = tl.minimum(count, near + TOP_K), chosen + row * CHOSEN_STRIDE
    recent_pages = pages + tl.load(recent_starts + row)
    where = recent, recent_pages, pooled, pooled_pages, ids, length, near, count
    split_size = tl.cdiv(tl.cdiv(count, BLOCK_N), splits) * BLOCK_N
    start, end = split * split_size, tl.minimum((split + 1) * split_size, count)

    head, n = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_N)
    line, d = row * HEADS + head, tl.arange(0, BLOCK_D)[None, :]
    live = (head[:, None] < HEADS) & (d < DIM)
    queries = tl.load(q + line[:, None] * DIM + d, mask=live, other=0.0)
    # The first split begins with the sink. The others begin with a score too small to count.
    top = tl.load(sinks + head, mask=(head < HEADS) & (split == 0), other=_EMPTY)
    total, acc = tl.full((BLOCK_H,), 1.0, tl.float32), tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    ahead = _keys(start + n, where, GEOMETRY, POOLED)
    for at in range(start, end, BLOCK_N):
        keys = ahead
        ahead = _keys(at + BLOCK_N + n, where, GEOMETRY, POOLED)
        k = tl.load(keys[:, None] + d, mask=d < DIM, other=0.0)
        scores = dot(queries, tl.trans(k)) * DIM**-0.5
        if at + BLOCK_N > end:  # the branch also keeps each warp group from computing all scores
            scores = tl.where(at + n[None, :] < end, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * rescale + tl.sum(weights, 1)
        acc = dot(weights.to(k.dtype), k, acc * rescale[:, None])
    tl.store(out + (line[:, None] * splits + split) * DIM + d, acc / total[:, None], mask=live)
    tl.store(lses + line * splits + split, top + tl.log(total), mask=head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    line, s, d = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, BLOCK_S)[:, None],
        tl.arange(0, BLOCK_D),
    )
    lse = tl.load(lses + line * splits + s, mask=s < splits, other=_EMPTY)
    source, inside = parts + (line * splits + s) * DIM + d[None, :], d[None, :] < DIM
    values = tl.load(source, mask=(s < splits) & inside, other=0.0).to(tl.float32)
    shares = tl.exp(lse - tl.max(lse))
    tl.store(out + line * DIM + d, tl.sum(values * shares, 0) / tl.sum(shares), mask=d < DIM)


def attend(
    q: Tensor,
    sinks: Tensor,
    window: int,
    top_k: int,
    recent: Paged,
    pooled: Paged | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    rows, heads, size = len(q), len(sinks), recent.pool.shape[2]
    many = rows > 8 or recent.deterministic
    wide = heads > 32 and many and q.itemsize == 2 and common.has_large_tiles(q)
    block_h, most = (64 if wide else 16), (1 if recent.deterministic else 16 if q.is_cuda else 2)
    tiles = triton.cdiv(heads, block_h)
    splits = max(min(8 * most // triton.next_power_of_2(rows * tiles), most), 1)
    parts = q.new_empty(rows, heads, splits, size)
    lses = q.new_empty(rows, heads, splits, dtype=torch.float32)
    launch(
        _attend,
        (rows, tiles, splits),
        *(q, sinks, parts, lses, splits, *recent[:4]),
        *(None, None) if pooled is None else (pooled.pool, pooled.page_starts),
        chosen,
        GEOMETRY=common.geometry(recent),
        POOLED=None if pooled is None else common.geometry(pooled),
        WINDOW=min(window, 2**30),
        TOP_K=top_k,
        CHOSEN_STRIDE=0 if chosen is None else chosen.stride(0),
        HEADS=heads,
        BLOCK_H=block_h,
        BLOCK_D=padded(size),
        BLOCK_N=32 if q.itemsize == 2 else 16,
        num_warps=8 if wide else 4,
        num_stages=1 + (q.itemsize == 2) * (1 + common.has_large_tiles(q)),
    )
    if splits == 1:
        return parts.view(rows, -1)
    out, sizes = q.new_empty(q.shape), {"DIM": size, "BLOCK_S": most, "BLOCK_D": padded(size)}
    launch(_merge, (rows * heads,), parts, lses, out, splits, **sizes)
    return out
