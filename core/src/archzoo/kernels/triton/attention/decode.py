"""Decode attention in one launch: QK norm, RoPE, the KV cache write, split-KV and its merge."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep, cdiv
from archzoo.kernels.triton.attention.cascade import add_shared
from archzoo.kernels.triton.attention.online_softmax import (
    LOG2_E,
    LOWEST,
    Dims,
    add_sinks,
    attend_tile,
    cache_arguments,
    load_tile,
    merge_splits,
    scale_scores,
    scoring_arguments,
    to_cache,
    upcast,
)
from archzoo.kernels.triton.attention.qk_prep import load_values, norm_and_rope, prep_arguments
from archzoo.kernels.triton.attention.split_kv import SplitResults
from archzoo.kernels.triton.common import is_last, pdl_trigger, pdl_wait, prefetch
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2


class Tiling(NamedTuple):
    block_n: int
    splits: int
    """The most programs that share one sequence's keys."""
    warps: int
    stages: int


def tiling(gpu: Gpu, programs: int, block_d: int, itemsize: int, cascade: bool = False) -> Tiling:
    """For this many (sequence, KV head) pairs, and heads padded to `block_d` elements.

    A few programs need many warps each to reach full bandwidth; many programs do better with few.
    """
    block_n = clamp(16384 // (block_d * itemsize), 16, 128)
    splits = clamp((2 if programs <= 16 else 3) * gpu.sm_count // programs, 1, 64)
    if cascade and block_d * itemsize == 256 and programs > 2 * gpu.sm_count:
        # Programs are short after a shared prefix, and with half the tile all run at once.
        return Tiling(block_n // 2, max(6 * gpu.sm_count // programs, 1), 1, 2)
    if 2 * gpu.sm_count < programs <= 4 * gpu.sm_count:
        splits = 3  # unsplit, these are one wave, which waits for its longest sequence
    if block_d > 256:  # fewer warps lack the registers for the accumulator
        return Tiling(block_n, splits, 8, 1 if itemsize > 2 else 3 if gpu.large_tiles else 2)
    wide = block_d >= (128 if programs > gpu.sm_count else 256)
    return Tiling(block_n, splits, 2 if programs > 2 * gpu.sm_count else 8 if wide else 4, 3)


@triton.jit
def _merge(
    scratch: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    heads: tl.tensor,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Combine the splits' outputs by their LSEs, always in the same order."""
    WIDTH: tl.constexpr = BLOCK_H * BLOCK_V
    STEP: tl.constexpr = min(max(4096 // WIDTH, 2), 8)
    i = tl.arange(0, WIDTH)
    row_max = tl.full((WIDTH,), LOWEST, tl.float32)
    row_sum, acc = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for first in tl.range(0, used, STEP, num_stages=1):
        partials, lses = (), ()
        for j in tl.static_range(STEP):
            part, valid = scratch + (first + j) * (2 * WIDTH) + i, first + j < used
            partials += (tl.load(part, mask=valid, other=0.0, cache_modifier=".cg"),)
            lses += (tl.load(part + WIDTH, mask=valid, other=LOWEST, cache_modifier=".cg"),)
        row_max, row_sum, acc = merge_splits((row_max, row_sum, acc), partials, lses)
    at = i if V_DIM == BLOCK_V else i // BLOCK_V * V_DIM + i % BLOCK_V
    tl.store(out + at, acc / row_sum, mask=(i < heads * BLOCK_V) & (i % BLOCK_V < V_DIM))


@triton.jit(do_not_specialize=["splits", "min_tiles"])
def _decode(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    counters: tl.tensor,
    decoding: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    min_tiles: tl.tensor,
    shared_pages: tl.tensor,
    shared_partials: tl.tensor,
    shared_lses: tl.tensor,
    shared_counts: tl.tensor,
    rotation: tl.tensor,
    query_scale: tl.tensor,
    q_gamma: tl.tensor,
    q_beta: tl.tensor,
    k_gamma: tl.tensor,
    k_beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    PREP: tl.constexpr,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    sinks: tl.tensor,
    distance_bias: tl.tensor,
    SCORING: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WARPS: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_H` query heads of one KV head, and one split of the cached keys.

    Earlier steps wrote those keys, so they may be read before the wait. The first split also stores
    the new key and attends to it from registers. The last split to finish merges them all.
    With cascade attention, keys begin after the shared pages, whose result the first split adds.
    Without `KV_PARTS`, an earlier layer of this step stored the new key: it is read after the wait.
    """
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    WINDOW: tl.constexpr = SCORING[1]
    KV_PARTS: tl.constexpr = PREP[6]
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD_TILES: tl.constexpr = triton.cdiv(GROUP, BLOCK_H)
    BLOCK_M: tl.constexpr = max(BLOCK_H, 16)
    pdl_trigger(PDL)
    # Splits are the slowest axis, so that those with no keys do not hold up the others.
    head_tile, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_head = head_tile // HEAD_TILES
    first_head = head_tile // HEAD_TILES * GROUP + head_tile % HEAD_TILES * BLOCK_H
    heads = tl.minimum(BLOCK_H, GROUP - head_tile % HEAD_TILES * BLOCK_H)
    position = tl.load(lengths + row) - 1
    slot = tl.load(slots + row).to(tl.int64)
    pages += tl.load(page_starts + row)
    oldest = 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    if shared_pages is not None:
        oldest = tl.load(shared_pages + row) * PAGE_SIZE
    tiles = tl.maximum(tl.cdiv(position - oldest, BLOCK_N), 1)
    tiles_per_split = tl.cdiv(tiles, tl.minimum(tl.maximum(tiles // min_tiles, 1), splits))
    used = tl.cdiv(tiles, tiles_per_split)
    if (split >= used) | (row >= tl.load(decoding)):
        if split == 0:  # a launch must not end before the one that it follows
            pdl_wait(PDL)
        return
    start = oldest + split * tiles_per_split * BLOCK_N
    end = tl.minimum(start + tiles_per_split * BLOCK_N, position)
    keys += kv_head.to(tl.int64) * head_stride
    values += kv_head.to(tl.int64) * head_stride
    kv = load_tile(keys, values, SLOT_STRIDE, pages, start, end, PAGE_SIZE, BLOCK_N, DIMS, True)
    if q_gamma is not None:
        SHARED: tl.constexpr = PREP[0] == "shared"
        prefetch(
            q_gamma + (0 if SHARED else first_head * HEAD_DIM),
            HEAD_DIM,
            1 if SHARED else heads,
            HEAD_DIM,
            WARPS,
            PDL,
        )
        prefetch(k_gamma + (0 if SHARED else kv_head * HEAD_DIM), HEAD_DIM, 1, HEAD_DIM, WARPS, PDL)
    pdl_wait(PDL)

    g, d, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_N)[None, :]
    head = first_head + tl.minimum(g, heads - 1)
    e, out_row = tl.arange(0, BLOCK_V)[None, :], row * HEADS + head
    source = qkv + row * QKV_WIDTH
    dtype = qkv.dtype.element_ty
    kv_heads = kv_head + tl.zeros_like(g)  # a copy in every row keeps one register layout
    if KV_PARTS > 0:
        new_v = load_values(source, kv_heads, HEADS, KV_HEADS, HEAD_DIM, V_DIM, BLOCK_V, PREP)
        new_v = to_cache(new_v, values, value_scale, dtype)
    q = norm_and_rope(
        source, head, rotation, row, q_gamma, q_beta, eps, offset, HEADS, HEAD_DIM, BLOCK_D, PREP
    )
    if KV_PARTS > 0:
        source += HEADS * HEAD_DIM
        new_k = norm_and_rope(
            source,
            kv_heads,
            rotation,
            row,
            k_gamma,
            k_beta,
            eps,
            offset,
            KV_HEADS,
            HEAD_DIM,
            BLOCK_D,
            PREP,
        )
        new_k = to_cache(new_k, keys, key_scale, dtype)
    else:
        new_at = (slot + tl.zeros_like(g)[:, None]) * SLOT_STRIDE
        new_k = tl.load(keys + (new_at + d), mask=d < HEAD_DIM, other=0.0)
        new_v = tl.load(values + (new_at + e), mask=e < V_DIM, other=0.0)
    if query_scale is not None:
        q *= tl.load(query_scale + row)
    q = q.to(dtype)
    if KV_PARTS > 0:
        stores = (split == 0) & (head_tile % HEAD_TILES == 0) & (g[:, None] == 0)
        tl.store(keys + (slot + g[:, None]) * SLOT_STRIDE + d, new_k, mask=stores & (d < HEAD_DIM))
        tl.store(values + (slot + g[:, None]) * SLOT_STRIDE + e, new_v, mask=stores & (e < V_DIM))

    scale *= key_scale
    new_score = tl.sum(q.to(tl.float32) * upcast(new_k, tl.float32), 1)
    new_score = scale_scores(new_score, scale, SCORING[0])
    if distance_bias is not None:
        own_bias = tl.load(distance_bias + out_row.to(tl.int64) * SCORING[5])
        new_score += own_bias.to(tl.float32) * LOG2_E
    new_weight = (split == 0).to(tl.float32)
    state = (
        tl.where(split == 0, new_score, LOWEST),
        tl.zeros((BLOCK_M,), tl.float32) + new_weight,
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32) + upcast(new_v, tl.float32) * new_weight,
    )
    state = add_sinks(state, sinks, out_row if SCORING[6] else head, split == 0)
    if shared_pages is not None:
        shared = shared_partials, shared_lses, shared_counts
        state = add_shared(state, shared, row * HEADS, head, (split == 0) & (oldest > 0), V_DIM)
    positions = out_row[:, None], head[:, None], position, start + n, end
    state = attend_tile(
        state, q, kv, positions, scale, slopes, block_mask, distance_bias, SCORING, True
    )
    if start + BLOCK_N < end:
        for at in range(start + BLOCK_N, end, BLOCK_N):
            tile = load_tile(
                keys, values, SLOT_STRIDE, pages, at, end, PAGE_SIZE, BLOCK_N, DIMS, True
            )
            later = out_row[:, None], head[:, None], position, at + n, end
            state = attend_tile(
                state, q, tile, later, scale, slopes, block_mask, distance_bias, SCORING, True
            )

    row_max, row_sum, acc = state
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a block mask can hide a whole split
    result = acc * (value_scale / row_sum)[:, None]
    out += (row * HEADS + first_head) * V_DIM
    if used == 1:
        live = (g[:, None] < heads) & (e < V_DIM)
        tl.store(out + g[:, None] * V_DIM + e, result, mask=live)
    else:
        counter = row * (KV_HEADS * HEAD_TILES) + head_tile
        # The LSE is stored for each output element, so that the merge needs no shuffles.
        scratch += counter * splits * (2 * BLOCK_H * BLOCK_V)
        part = scratch + (split * 2 * BLOCK_H + g[:, None]) * BLOCK_V + e
        lses = tl.broadcast_to((row_max + tl.log2(row_sum))[:, None], BLOCK_M, BLOCK_V)
        tl.store(part, result, mask=g[:, None] < BLOCK_H)
        tl.store(part + BLOCK_H * BLOCK_V, lses, mask=g[:, None] < BLOCK_H)
        if is_last(counters + counter, used):
            _merge(scratch, out, used, heads, V_DIM, BLOCK_V, BLOCK_H)


def decode(
    gpu: Gpu,
    qkv: Tensor,
    prep: QKPrep,
    spec: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    out: Tensor,
    shared: SplitResults | None = None,
) -> None:
    """Fill the rows of `out` that belong to decoding sequences, and store their keys."""
    indices, sequences = batch.device, batch.shape.sequences
    dims, group = Dims.of(spec), spec.heads // spec.kv_heads
    block_h = min(next_power_of_2(group), 16)
    head_tiles = spec.kv_heads * cdiv(group, block_h)
    tile = tiling(gpu, sequences * head_tiles, dims.widest, qkv.itemsize, shared is not None)
    splits = tile.splits
    min_tiles = 320 // tile.block_n if sequences * head_tiles > gpu.sm_count else 1
    if batch.shape.uneven:  # many splits for a long sequence, and no more for the short ones
        splits = clamp(8192 // (sequences * head_tiles), splits, 32)
        min_tiles = 1024 // tile.block_n
    scratch_rows = sequences * head_tiles * splits * block_h if splits > 1 else 1
    scratch = qkv.new_empty(scratch_rows, 2 * dims.block_v, dtype=torch.float32)
    gpu.launch(
        _decode,
        (head_tiles, sequences, splits),
        *(qkv, *cache_arguments(cache), out, scratch, gpu.counters, indices.decoding),
        *(indices.lengths, indices.slots, indices.page_starts, indices.pages, splits, min_tiles),
        *((None,) * 4 if shared is None else (indices.shared_pages, *shared)),
        *prep_arguments(prep, spec),
        *scoring_arguments(spec),
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        DIMS=tuple(dims),
        QKV_WIDTH=qkv.shape[1],
        SLOT_STRIDE=cache.keys.stride(1),
        BLOCK_H=block_h,
        PAGE_SIZE=batch.page_size,
        BLOCK_N=tile.block_n,
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
