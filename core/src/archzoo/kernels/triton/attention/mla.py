"""MLA in its absorbed form: all heads attend to one cached latent vector for each token.

So many heads share a key that one token can fill a tile, and one kernel serves decode and prefill.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch, Shape
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.reference.mla import as_mqa, cache_scale
from archzoo.kernels.specs import Latent, LayerCache, Packed, cdiv
from archzoo.kernels.triton.attention import sparse
from archzoo.kernels.triton.attention.mla_absorb import absorb_and_store, expand
from archzoo.kernels.triton.attention.online_softmax import LOG2_E, LOWEST, add_sinks, upcast
from archzoo.kernels.triton.attention.split_kv import SplitResults, merge, store_split
from archzoo.kernels.triton.common import dot, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2

MAX_SPLITS = 64


class Tiling(NamedTuple):
    block_m: int
    """The (token, head) pairs of a program."""
    block_n: int
    warps: int
    stages: int


def tiling(gpu: Gpu, spec: Latent, itemsize: int, prefills: bool) -> Tiling:
    if spec.rank > 512:  # a wider accumulator needs more threads, and its keys more shared memory
        large = gpu.large_tiles and itemsize == 2
        return Tiling(32, 32, 8, 2) if large else Tiling(16, 16, 8, 1)
    if itemsize > 2:
        return Tiling(16, 16, 4, 1)
    if gpu.large_tiles and (spec.heads > 32 or prefills or gpu.batch_invariant):
        # sm_100 passes more operands through shared memory, which leaves less for wide keys.
        return Tiling(64, 32, 8, 3 if spec.rope_dim <= 64 or gpu.capability == 90 else 2)
    return Tiling(16, 32, 4, 2)


def _splits(gpu: Gpu, shape: Shape, programs: int) -> int:
    """The most programs that share a tile's keys. It changes only at powers of two."""
    if gpu.batch_invariant:
        return 1
    wanted = gpu.sm_count * (8 if shape.uneven and not shape.prefills else 1)
    return clamp(wanted // next_power_of_2(programs), 1, MAX_SPLITS)


@triton.jit(do_not_specialize=["sequences", "splits"])
def _mla(
    queries: tl.tensor,
    keys: tl.tensor,
    key_scale: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    counts: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SEQUENCES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_Q` tokens of one sequence, `BLOCK_H` heads, and one KV split.

    With one split, the result overwrites the queries, which no other program reads.
    """
    BLOCK_Q: tl.constexpr = BLOCK_M // BLOCK_H
    HEAD_TILES: tl.constexpr = triton.cdiv(HEADS, BLOCK_H)
    WIDTH: tl.constexpr = KV_RANK + ROPE_DIM
    pdl_trigger(PDL)
    head_tile = tl.program_id(0) % HEAD_TILES
    tile = tl.program_id(0) // HEAD_TILES
    split = tl.program_id(1)
    s = tl.arange(0, SEQUENCES)
    given = s < sequences
    sizes = tl.load(row_starts + s + 1, given, 0) - tl.load(row_starts + s, given, 0)
    tile_ends = tl.cumsum(tl.cdiv(sizes, BLOCK_Q))
    sequence = tl.sum((tile_ends <= tile).to(tl.int32))
    if sequence >= sequences:
        pdl_wait(PDL)
        return
    tile = tl.sum(tl.where(s == sequence, tile_ends, 0)) - 1 - tile  # the longest goes first
    first_row = tl.load(row_starts + sequence) + tile * BLOCK_Q
    end_row, length = tl.load(row_starts + sequence + 1), tl.load(lengths + sequence)
    first = length - (end_row - first_row)
    seen = tl.minimum(first + BLOCK_Q, length)
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    split_size = tl.cdiv(tl.cdiv(seen - oldest, BLOCK_N), splits) * BLOCK_N
    start = oldest + split * split_size
    end = tl.minimum(start + split_size, seen)
    if start >= seen:
        return
    pages += tl.load(page_starts + sequence)
    pdl_wait(PDL)

    m, n = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)
    r, t = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    row = first_row + m // BLOCK_H
    head = head_tile * BLOCK_H + m % BLOCK_H
    position = first + m // BLOCK_H
    live, out_row = (row < end_row) & (head < HEADS), row.to(tl.int64) * HEADS + head
    q = tl.load(queries + out_row * WIDTH + r, mask=live & (r < KV_RANK), other=0.0)
    q_rope = tl.load(queries + out_row * WIDTH + KV_RANK + t, mask=live & (t < ROPE_DIM), other=0.0)
    row_max, row_sum = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_RANK), tl.float32)
    scale *= key_scale * LOG2_E
    # The page id is read an iteration ahead, or it would take one of the pipeline's stages.
    prefetched = tl.load(pages + start // PAGE_SIZE)
    for at in range(start, end, BLOCK_N):
        page = prefetched
        prefetched = tl.load(pages + tl.minimum(at + BLOCK_N, end - 1) // PAGE_SIZE)
        kv = keys + (page.to(tl.int64) * PAGE_SIZE + at % PAGE_SIZE) * WIDTH + n[:, None] * WIDTH
        written = at + n[:, None] < end
        k = upcast(tl.load(kv + r, mask=written & (r < KV_RANK), other=0.0), q.dtype)
        k_rope = tl.load(kv + KV_RANK + t, mask=written & (t < ROPE_DIM), other=0.0)
        zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        scores = dot(q, tl.trans(k), zeros) * scale
        if ROPE_DIM > 0:
            scores += dot(q_rope, tl.trans(upcast(k_rope, q.dtype)), zeros) * scale
        # This branch also hides the chained dots from Triton, which would otherwise make every
        # warp group compute all of the first.
        if at + BLOCK_N > first:
            scores = tl.where(at + n[None, :] <= position, scores, float("-inf"))
        if WINDOW is not None:
            scores = tl.where(position - (at + n[None, :]) < WINDOW, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        acc = dot(weights.to(k.dtype), k, acc * rescale[:, None])

    sink = tl.minimum(head_tile * BLOCK_H + tl.arange(0, BLOCK_M) % BLOCK_H, HEADS - 1)
    state = add_sinks((row_max, row_sum, acc), sinks, sink, split == 0)
    location = out_row, split, tl.cdiv(seen - oldest, split_size), splits
    parts, target = (partials, lses, counts), queries + out_row * WIDTH
    store_split(state, key_scale, target, parts, location, live, KV_RANK)


def attend(
    gpu: Gpu, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
) -> Tensor:
    """Every row's latent vector is written to the KV cache in a launch before any row attends."""
    weight = spec.weight
    if isinstance(weight, Packed) and weight.order is not None:
        spec = spec._replace(weight=dense(weight, q.dtype))
    queries = absorb_and_store(gpu, q, kv, spec, cache, batch)
    if spec.chosen is not None:
        scaled = cache._replace(key_scale=cache_scale(cache), value_scale=cache_scale(cache))
        sparse.attend(gpu, queries, as_mqa(spec), scaled, batch, queries[..., : spec.rank])
        return expand(gpu, queries, spec)
    indices, shape, (rows, heads, width) = batch.device, batch.shape, queries.shape
    tile = tiling(gpu, spec, q.itemsize, shape.prefills)
    block_h = min(next_power_of_2(heads), tile.block_m)
    tiles = min(rows, (rows - 1) // (tile.block_m // block_h) + shape.sequences)
    programs = tiles * cdiv(heads, block_h)
    splits, block = _splits(gpu, shape, programs), max(next_power_of_2(spec.rank), 16)
    parts = SplitResults.empty(q, rows * heads, splits, spec.rank)
    gpu.launch(
        _mla,
        (programs, splits),
        *(queries, cache.keys, cache_scale(cache), *parts, indices.row_starts, indices.lengths),
        *(indices.page_starts, indices.pages, shape.sequences, splits, float(spec.scale)),
        spec.sinks,
        WINDOW=None if spec.window is None else min(spec.window, 2**30),
        HEADS=heads,
        KV_RANK=spec.rank,
        ROPE_DIM=spec.rope_dim,
        BLOCK_RANK=block,
        BLOCK_ROPE=next_power_of_2(max(spec.rope_dim, 16)),
        PAGE_SIZE=batch.page_size,
        BLOCK_M=tile.block_m,
        BLOCK_H=block_h,
        BLOCK_N=min(tile.block_n, batch.page_size),
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    merge(gpu, parts, queries, width)
    return expand(gpu, queries, spec)
