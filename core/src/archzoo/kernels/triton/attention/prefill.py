"""Prefill attention over the paged KV cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
from archzoo.kernels.triton.attention import fixed_splits
from archzoo.kernels.triton.attention.fixed_splits import join, split_of, split_start, store_state
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    Dims,
    add_sinks,
    attend_tile,
    cache_arguments,
    find_tile,
    load_tile,
    scoring_arguments,
)
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, next_power_of_2


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


def tiling(gpu: Gpu, block_d: int, itemsize: int) -> Tiling:
    """For heads padded to `block_d` elements."""
    if block_d > 256:
        if itemsize > 2:
            return Tiling(16, 16, 8, 1)
        return Tiling(64, 32, 8, 2) if gpu.large_tiles else Tiling(32, 16, 8, 1)
    if itemsize > 2:
        return Tiling(32, 16 if block_d > 128 else 32, 4, 1)
    if block_d > 128:
        return Tiling(64, 32, 4, 2)
    return Tiling(64, 64, 4, 3 if gpu.large_tiles else 2)


@triton.jit
def _attend(
    state: tl.tuple,
    rows: tl.tuple,
    cache: tl.tuple,
    low: tl.tensor,
    diagonal: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    distance_bias: tl.tensor,
    SCORING: tl.constexpr,
    SIZES: tl.constexpr,
    DIMS: tl.constexpr,
) -> Any:
    """The keys from `low` to `high`. Those from `diagonal` on may lie after some of the queries."""
    SLOT_STRIDE: tl.constexpr = SIZES[0]
    PAGE_SIZE: tl.constexpr = SIZES[1]
    BLOCK_N: tl.constexpr = SIZES[2]
    WINDOWED: tl.constexpr = SCORING[1] is not None
    q, out_row, head, position = rows
    keys, values, pages, end = cache
    n = tl.arange(0, BLOCK_N)[None, :]
    for start in range(low, diagonal, BLOCK_N):
        kv = load_tile(
            keys, values, SLOT_STRIDE, pages, start, end, PAGE_SIZE, BLOCK_N, DIMS, False
        )
        positions = out_row, head, position, start + n, end
        state = attend_tile(
            state, q, kv, positions, scale, slopes, block_mask, distance_bias, SCORING, WINDOWED
        )
    for start in tl.range(diagonal, high, BLOCK_N, num_stages=1):
        kv = load_tile(keys, values, SLOT_STRIDE, pages, start, end, PAGE_SIZE, BLOCK_N, DIMS, True)
        masked = out_row, head, position, start + n, position + 1
        state = attend_tile(
            state, q, kv, masked, scale, slopes, block_mask, distance_bias, SCORING, True
        )
    return state


@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    scratch: tl.tensor,
    decoding: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    sinks: tl.tensor,
    distance_bias: tl.tensor,
    SCORING: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_Q` tokens of one sequence, and `BLOCK_H` query heads of one KV head.

    The tiles with the most keys are scheduled first. With `scratch`, keys are split at fixed
    positions. If the grid has a second axis, that is the split, and its state goes to `scratch`.
    """
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    WINDOW: tl.constexpr = SCORING[1]
    BLOCK_Q: tl.constexpr = BLOCK_M // BLOCK_H
    HEAD_TILES: tl.constexpr = triton.cdiv(GROUP, BLOCK_H)
    ALL_HEAD_TILES: tl.constexpr = HEADS // GROUP * HEAD_TILES
    pdl_trigger(PDL)
    head_tile, tile = tl.program_id(0) % ALL_HEAD_TILES, tl.program_id(0) // ALL_HEAD_TILES
    kv_head = (head_tile // HEAD_TILES).to(tl.int64)
    s = tl.arange(0, SEQUENCES)
    prefills = (s >= tl.load(decoding)) & (s < sequences)
    sequence, tile = find_tile(tile, s, prefills, row_starts, 1, BLOCK_Q)
    if sequence >= sequences:
        pdl_wait(PDL)
        return
    first_row, end_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    length = tl.load(lengths + sequence)
    pages += tl.load(page_starts + sequence)
    keys += kv_head * head_stride
    values += kv_head * head_stride
    pdl_wait(PDL)

    first_row += tile * BLOCK_Q
    first = length - (end_row - first_row)
    end = tl.minimum(first + BLOCK_Q, length)
    m, d = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    row, position = first_row + m // BLOCK_H, tl.minimum(first + m // BLOCK_H, length - 1)
    in_group = (
        head_tile % HEAD_TILES if BLOCK_H == 1 else head_tile % HEAD_TILES * BLOCK_H + m % BLOCK_H
    )
    head = head_tile // HEAD_TILES * GROUP + tl.minimum(in_group, GROUP - 1)
    line, live = row.to(tl.int64) * HEADS + head, (row < end_row) & (in_group < GROUP)
    out_row = tl.minimum(row, end_row - 1) * HEADS + head
    q = tl.load(queries + (line * HEAD_DIM + d), mask=live & (d < HEAD_DIM), other=0.0)
    empty = (
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
    )
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    diagonal = first // BLOCK_N * BLOCK_N
    rows, cache = (q, out_row, head, position), (keys, values, pages, end)
    scale *= key_scale
    SIZES: tl.constexpr = SLOT_STRIDE, PAGE_SIZE, BLOCK_N
    if scratch is None:
        state = _attend(
            empty,
            rows,
            cache,
            oldest,
            diagonal,
            end,
            scale,
            slopes,
            block_mask,
            distance_bias,
            SCORING,
            SIZES,
            DIMS,
        )
    else:
        state, own = empty, tl.program_id(1)
        first_split, last_split = 0 if WINDOW is None else split_of(oldest), split_of(end - 1)
        if tl.num_programs(1) > 1:
            if (own < first_split) | (own > last_split):
                return
            first_split, last_split = own, own
        for split in tl.range(first_split, last_split + 1, num_stages=1):
            low = tl.maximum(split_start(split), oldest)
            high = tl.minimum(split_start(split + 1), end)
            edge = tl.maximum(low, tl.minimum(high, diagonal))
            part = _attend(
                empty,
                rows,
                cache,
                low,
                edge,
                high,
                scale,
                slopes,
                block_mask,
                distance_bias,
                SCORING,
                SIZES,
                DIMS,
            )
            state = join(state, part)
        if tl.num_programs(1) > 1:
            store_state(state, scratch, line, own, live)
            return
    sink = out_row if SCORING[6] else head + tl.zeros_like(m)
    state = add_sinks(state, sinks, tl.reshape(sink, (BLOCK_M,)), True)
    e, result = tl.arange(0, BLOCK_V)[None, :], state[2] * (value_scale / state[1])[:, None]
    tl.store(out + (line * V_DIM + e), result, mask=live & (e < V_DIM))


def prefill(
    gpu: Gpu,
    queries: Tensor,
    spec: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    skip: Tensor,
    out: Tensor,
    pack_gqa: bool = False,
) -> None:
    """Fill the rows of `out` that belong to sequences from number `skip[0]` on.

    With `pack_gqa`, a KV head's query heads share a program, which suits few new tokens.
    """
    indices, shape = batch.device, batch.shape
    dims, group = Dims.of(spec), spec.heads // spec.kv_heads
    tile = tiling(gpu, dims.widest, queries.itemsize)
    block_h = min(next_power_of_2(group), 16) if pack_gqa else 1
    tiles = (shape.rows - 1) // (tile.block_m // block_h) + shape.sequences
    head_tiles, scratch, splits = spec.kv_heads * cdiv(group, block_h), None, 1
    if gpu.batch_invariant:
        if not shape.prefills and shape.sequences * head_tiles <= 2 * gpu.sm_count:
            splits = fixed_splits.SPLITS
        lines = shape.rows * spec.heads if splits > 1 else 1
        scratch = queries.new_empty(lines, splits, dims.block_v + 4, dtype=torch.float32)
    gpu.launch(
        _prefill,
        (tiles * head_tiles, splits),
        *(
            queries,
            *cache_arguments(cache),
            out,
            scratch,
            skip,
            indices.row_starts,
            indices.lengths,
        ),
        *(indices.page_starts, indices.pages, shape.sequences),
        *scoring_arguments(spec),
        HEADS=spec.heads,
        GROUP=group,
        DIMS=tuple(dims),
        SLOT_STRIDE=cache.keys.stride(1),
        PAGE_SIZE=batch.page_size,
        BLOCK_M=tile.block_m,
        BLOCK_H=block_h,
        BLOCK_N=tile.block_n,
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if scratch is not None and splits > 1:
        fixed_splits.merge(gpu, scratch, spec, cache, batch, out)
