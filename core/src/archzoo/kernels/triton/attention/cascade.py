"""Cascade attention: decoding sequences that share a prefix read its keys and values once.

This kernel attends to the shared pages. The decode kernel merges the result with the rest.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    Dims,
    attend_tile,
    cache_arguments,
    find_tile,
    load_tile,
    scoring_arguments,
)
from archzoo.kernels.triton.attention.prefill import tiling
from archzoo.kernels.triton.attention.split_kv import SplitResults, store_split
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu

MAX_SPLITS = tl.constexpr(8)


@triton.jit(do_not_specialize=["sequences"])
def _shared_prefix(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    counts: tl.tensor,
    group_starts: tl.tensor,
    group_rows: tl.tensor,
    shared_pages: tl.tensor,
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
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is `BLOCK_M` (sequence, query head) pairs of one group and one KV head.

    Only the device knows how many tiles there are, so the programs are persistent.
    """
    HEAD_DIM: tl.constexpr = DIMS[0]
    BLOCK_D: tl.constexpr = DIMS[1]
    V_DIM: tl.constexpr = DIMS[2]
    BLOCK_V: tl.constexpr = DIMS[3]
    GQA: tl.constexpr = HEADS // KV_HEADS
    pdl_trigger(PDL)
    s = tl.arange(0, SEQUENCES)
    used = s < sequences
    sizes = tl.load(group_starts + s + 1, used, 0) - tl.load(group_starts + s, used, 0)
    tiles = tl.sum(tl.cdiv(sizes * GQA, BLOCK_M)) * KV_HEADS
    splits = tl.minimum(tl.maximum(tl.num_programs(0) // tl.maximum(tiles, 1), 1), MAX_SPLITS)
    pdl_wait(PDL)
    for work in tl.range(tl.program_id(0), tiles * splits, tl.num_programs(0), num_stages=1):
        kv_head, split = tl.cast(work % KV_HEADS, tl.int64), work // tiles
        group, tile = find_tile(work % tiles // KV_HEADS, s, used, group_starts, GQA, BLOCK_M)
        first, end_member = tl.load(group_starts + group), tl.load(group_starts + group + 1)
        leader = tl.load(group_rows + first)
        own_pages, shared = pages + tl.load(page_starts + leader), tl.load(shared_pages + leader)
        per_split = tl.cdiv(shared, splits)
        start = split * per_split * PAGE_SIZE
        end = tl.minimum((split + 1) * per_split, shared) * PAGE_SIZE
        if start < end:
            line = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
            d = tl.arange(0, BLOCK_D)[None, :]
            live = first + line // GQA < end_member
            row = tl.load(group_rows + first + line // GQA, live, 0)
            head = kv_head * GQA + line % GQA
            position = tl.load(lengths + row) - 1
            out_row = row * HEADS + head
            q = tl.load(queries + out_row * HEAD_DIM + d, live & (d < HEAD_DIM), 0.0)
            state = (
                tl.full((BLOCK_M,), LOWEST, tl.float32),
                tl.zeros((BLOCK_M,), tl.float32),
                tl.zeros((BLOCK_M, BLOCK_V), tl.float32),
            )
            own = keys + kv_head * head_stride, values + kv_head * head_stride
            for at in range(start, end, BLOCK_N):
                kv = load_tile(
                    own[0], own[1], SLOT_STRIDE, own_pages, at, end, PAGE_SIZE, BLOCK_N, DIMS, False
                )
                positions = out_row, head, position, at + tl.arange(0, BLOCK_N)[None, :], end
                state = attend_tile(
                    state,
                    q,
                    kv,
                    positions,
                    scale * key_scale,
                    slopes,
                    block_mask,
                    distance_bias,
                    SCORING,
                    False,
                )
            parts = partials, lses, counts
            location = out_row, split, tl.cdiv(shared, per_split), MAX_SPLITS
            store_split(state, 1.0, partials + out_row * V_DIM, parts, location, live, V_DIM)


@triton.jit
def add_shared(
    state: tl.tuple,
    shared: tl.tuple,
    first: tl.tensor,
    head: tl.tensor,
    include: tl.tensor,
    V_DIM: tl.constexpr,
) -> Any:
    """Where `include` is set, add the prefix's splits for output rows `first + head` to a state."""
    row_max, row_sum, acc = state
    partials, lses, counts = shared
    d = tl.arange(0, acc.shape[1])[None, :]
    for split in tl.range(tl.load(counts + first, include, 0), num_stages=1):
        at = (first + head) * MAX_SPLITS + split
        lse = tl.load(lses + at)
        partial = tl.load(partials + at[:, None] * V_DIM + d, d < V_DIM, 0.0)
        new_max = tl.maximum(row_max, lse)
        rescale, weight = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
        row_max, row_sum = new_max, row_sum * rescale + weight
        acc = acc * rescale[:, None] + partial.to(tl.float32) * weight[:, None]
    return row_max, row_sum, acc


def attend_shared(
    gpu: Gpu, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch
) -> SplitResults:
    """The partial outputs lack the cache's value scale, and the sinks."""
    indices, sequences = batch.device, batch.shape.sequences
    dims = Dims.of(spec)
    tile = tiling(gpu, dims.widest, queries.itemsize)
    parts = SplitResults.empty(queries, sequences * spec.heads, MAX_SPLITS.value, spec.v_dim)
    gpu.launch(
        _shared_prefix,
        (2 * gpu.sm_count,),
        *(queries, *cache_arguments(cache), *parts),
        *(indices.group_starts, indices.group_rows, indices.shared_pages),
        *(indices.lengths, indices.page_starts, indices.pages, sequences),
        *scoring_arguments(spec),
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        DIMS=tuple(dims),
        SLOT_STRIDE=cache.keys.stride(1),
        PAGE_SIZE=batch.page_size,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return parts
