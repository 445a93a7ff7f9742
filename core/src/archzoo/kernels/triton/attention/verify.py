"""Attention for speculative decoding's verify step: several decode rows of one request.

Those rows share a program, so the request's keys are read once and not once for each row.
"""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
from archzoo.kernels.triton.attention.decode import tiling
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    Dims,
    add_sinks,
    attend_tile,
    cache_arguments,
    load_tile,
    scoring_arguments,
)
from archzoo.kernels.triton.attention.split_kv import SplitResults, merge, store_split
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2

_TYPICAL_ROWS = 4
"""A request's rows in a verify step: its last token, and the draft tokens."""


@triton.jit(do_not_specialize=["splits"])
def _verify(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    counts: tl.tensor,
    decoding: tl.tensor,
    links: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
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
    SLOT_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_Q` rows of one request, `BLOCK_H` heads, and one split of the keys."""
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    WINDOW: tl.constexpr = SCORING[1]
    BLOCK_Q: tl.constexpr = BLOCK_M // BLOCK_H
    HEAD_TILES: tl.constexpr = triton.cdiv(GROUP, BLOCK_H)
    pdl_trigger(PDL)
    head_tile, split, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    link, ahead, rows = tl.load(links + first_row), tl.arange(0, BLOCK_Q), tl.load(decoding)
    following = tl.load(links + first_row + ahead, mask=first_row + ahead < rows, other=-1)
    count = tl.sum((following == link + ahead).to(tl.int32))
    first = tl.load(lengths + first_row) - 1
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    tiles = tl.maximum(tl.cdiv(first + count - oldest, BLOCK_N), 1)
    tiles_per_split = tl.cdiv(tiles, splits)
    used = tl.cdiv(tiles, tiles_per_split)
    if (link % BLOCK_Q != 0) | (count == 0) | (split >= used):
        return
    start = oldest + split * tiles_per_split * BLOCK_N
    end = tl.minimum(start + tiles_per_split * BLOCK_N, first + count)
    pages += tl.load(page_starts + first_row + count - 1)
    keys += (head_tile // HEAD_TILES).to(tl.int64) * head_stride
    values += (head_tile // HEAD_TILES).to(tl.int64) * head_stride
    pdl_wait(PDL)

    m, d = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    step = tl.minimum(m // BLOCK_H, count - 1)
    in_group = head_tile % HEAD_TILES * BLOCK_H + m % BLOCK_H
    head = head_tile // HEAD_TILES * GROUP + tl.minimum(in_group, GROUP - 1)
    live, out_row = (m // BLOCK_H < count) & (in_group < GROUP), (first_row + step) * HEADS + head
    q = tl.load(queries + out_row * HEAD_DIM + d, mask=live & (d < HEAD_DIM), other=0.0)
    state = (
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
    )
    scale *= key_scale
    n = tl.arange(0, BLOCK_N)[None, :]
    for at in range(start, end, BLOCK_N):
        tile = load_tile(keys, values, SLOT_STRIDE, pages, at, end, PAGE_SIZE, BLOCK_N, DIMS, True)
        positions = out_row, head, first + step, at + n, first + step + 1
        state = attend_tile(
            state, q, tile, positions, scale, slopes, block_mask, distance_bias, SCORING, True
        )
    state = add_sinks(
        state, sinks, tl.reshape(out_row if SCORING[6] else head, (BLOCK_M,)), split == 0
    )
    location = out_row, split, used, splits
    parts = partials, lses, counts
    store_split(state, value_scale, out + out_row * V_DIM, parts, location, live, V_DIM)


def verify(
    gpu: Gpu, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    """Fill the rows of `out` that belong to decoding sequences, whose keys are stored already."""
    indices, sequences = batch.device, batch.shape.sequences
    dims, group = Dims.of(spec), spec.heads // spec.kv_heads
    max_block_m = 64 if dims.widest * queries.itemsize <= 256 and queries.itemsize == 2 else 32
    max_block_m = 16 if dims.widest > 256 else max_block_m
    block_h = min(next_power_of_2(group), max_block_m // _TYPICAL_ROWS)
    head_tiles = spec.kv_heads * cdiv(group, block_h)
    tile = tiling(
        gpu, cdiv(next_power_of_2(sequences), _TYPICAL_ROWS) * head_tiles, dims.widest, out.itemsize
    )
    splits = clamp(tile.splits, 8 if batch.shape.uneven else 1, 32)
    parts = SplitResults.empty(queries, sequences * spec.heads, splits, spec.v_dim)
    gpu.launch(
        _verify,
        (head_tiles, splits, sequences),
        *(queries, *cache_arguments(cache), out, *parts, indices.decoding, indices.links),
        *(indices.lengths, indices.page_starts, indices.pages, splits),
        *scoring_arguments(spec),
        HEADS=spec.heads,
        GROUP=group,
        DIMS=tuple(dims),
        SLOT_STRIDE=cache.keys.stride(1),
        PAGE_SIZE=batch.page_size,
        BLOCK_M=max(block_h * _TYPICAL_ROWS, 16),
        BLOCK_H=block_h,
        BLOCK_N=tile.block_n,
        num_warps=8 if dims.widest > 256 else 4,
        num_stages=tile.stages,
    )
    merge(gpu, parts, out, spec.v_dim)
