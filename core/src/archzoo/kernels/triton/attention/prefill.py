"""Prefill attention over the paged KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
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
        return Tiling(32, 32, 8, 2) if gpu.large_tiles else Tiling(32, 16, 8, 1)
    if itemsize > 2:
        return Tiling(32, 16 if block_d > 128 else 32, 4, 1)
    if block_d > 128:
        return Tiling(64, 32, 4, 2)
    return Tiling(64, 64, 4, 3 if gpu.large_tiles else 2)


@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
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

    The tiles with the most keys are scheduled first.
    """
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    WINDOW: tl.constexpr = SCORING[1]
    WINDOWED: tl.constexpr = WINDOW is not None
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
    state = (
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
    )
    scale *= key_scale
    n = tl.arange(0, BLOCK_N)[None, :]
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    diagonal = first // BLOCK_N * BLOCK_N
    for start in range(oldest, diagonal, BLOCK_N):
        kv = load_tile(
            keys, values, SLOT_STRIDE, pages, start, end, PAGE_SIZE, BLOCK_N, DIMS, False
        )
        positions = out_row, head, position, start + n, end
        state = attend_tile(
            state, q, kv, positions, scale, slopes, block_mask, distance_bias, SCORING, WINDOWED
        )
    for start in tl.range(diagonal, end, BLOCK_N, num_stages=1):
        kv = load_tile(keys, values, SLOT_STRIDE, pages, start, end, PAGE_SIZE, BLOCK_N, DIMS, True)
        masked = out_row, head, position, start + n, position + 1
        state = attend_tile(
            state, q, kv, masked, scale, slopes, block_mask, distance_bias, SCORING, True
        )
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
    gpu.launch(
        _prefill,
        (tiles * spec.kv_heads * cdiv(group, block_h),),
        *(queries, *cache_arguments(cache), out, skip, indices.row_starts, indices.lengths),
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
