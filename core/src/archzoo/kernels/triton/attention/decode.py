"""Attention for sequences with one new token: QK prep, the cache write and split-KV, in one."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep, cdiv
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    attend,
    cache_arguments,
    cached,
    joined,
    load_tile,
    rule_arguments,
    scaled,
    sunk,
    widened,
)
from archzoo.kernels.triton.attention.qk_prep import prep_arguments, prepared
from archzoo.kernels.triton.common import clip, is_last, load_upto, prefetch, signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two


class Tiling(NamedTuple):
    keys: int
    splits: int
    """The most programs that share one sequence's keys."""
    warps: int
    stages: int


def tiling(gpu: Gpu, programs: int, block: int, item: int) -> Tiling:
    """For this many (sequence, KV head) pairs, and heads of `block` elements of `item` bytes.

    A few programs need many warps each to draw the full bandwidth; many do better with few.
    """
    keys = clamp(16384 // (block * item), 16, 128)
    splits = clamp((2 if programs <= 16 else 3) * gpu.sm_count // programs, 1, 64)
    if 2 * gpu.sm_count < programs <= 4 * gpu.sm_count:
        splits = 3  # these would all run at once, and the longest would end alone
    paired = programs > gpu.sm_count and block >= 128
    return Tiling(keys, splits, 2 if programs > 2 * gpu.sm_count else 8 if paired else 4, 3)


@triton.jit
def _merge(
    partial: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Average the splits' outputs by their total weights, always in the same order."""
    WIDTH: tl.constexpr = GROUP_BLOCK * BLOCK
    STEP: tl.constexpr = min(max(4096 // WIDTH, 2), 8)
    i = tl.arange(0, WIDTH)
    top = tl.full((WIDTH,), LOWEST, tl.float32)
    total, mix = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for first in tl.range(0, used, STEP, num_stages=1):
        means, logs = (), ()
        for j in tl.static_range(STEP):
            line, valid = partial + (first + j) * (2 * WIDTH) + i, first + j < used
            means += (tl.load(line, mask=valid, other=0.0, cache_modifier=".cg"),)
            logs += (tl.load(line + WIDTH, mask=valid, other=LOWEST, cache_modifier=".cg"),)
        top, total, mix = joined((top, total, mix), means, logs)
    at = i if SIZE == BLOCK else i // BLOCK * SIZE + i % BLOCK
    tl.store(out + at, mix / total, mask=(i < heads * BLOCK) & (i % BLOCK < SIZE))


@triton.jit(do_not_specialize=["splits", "least"])
def _decode(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    counters: tl.tensor,
    decoding: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    splits: tl.tensor,
    least: tl.tensor,
    rotation: tl.tensor,
    query_scale: tl.tensor,
    q_gain: tl.tensor,
    q_shift: tl.tensor,
    k_gain: tl.tensor,
    k_shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    PREP: tl.constexpr,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    sinks: tl.tensor,
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    WARPS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes the queries of one KV head, and a stretch of the earlier keys.

    Earlier steps wrote those keys, so they may be read before the wait. The first split also
    stores the new key and attends to it from registers; the last split to finish merges all.
    """
    WINDOW: tl.constexpr = RULE[1]
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SHARES: tl.constexpr = (GROUP + GROUP_BLOCK - 1) // GROUP_BLOCK
    LINES: tl.constexpr = max(GROUP_BLOCK, 16)
    signal(HOPPER)
    share, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_head, first_head = share // SHARES, share // SHARES * GROUP + share % SHARES * GROUP_BLOCK
    heads = tl.minimum(GROUP_BLOCK, GROUP - share % SHARES * GROUP_BLOCK)
    position = tl.load(lengths + row) - 1
    slot = tl.load(slots + row).to(tl.int64)
    pages += tl.load(page_starts + row)
    oldest = 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS
    tiles = tl.maximum(tl.cdiv(position - oldest, KEYS), 1)
    stretch = tl.maximum(tl.cdiv(tiles, splits), least)
    used = tl.cdiv(tiles, stretch)
    if (split >= used) | (row >= tl.load(decoding)):
        if split == 0:  # a launch must not end before the one that it follows
            wait(HOPPER)
        return
    start = oldest + split * stretch * KEYS
    end = tl.minimum(start + stretch * KEYS, position)
    keys += kv_head.to(tl.int64) * head_stride
    values += kv_head.to(tl.int64) * head_stride
    held = load_tile(keys, values, pages, start, end, PAGE, KEYS, SIZE, BLOCK, True)
    if q_gain is not None:
        SHARED: tl.constexpr = PREP[0] == "shared"
        prefetch(
            q_gain + (0 if SHARED else first_head * SIZE),
            SIZE,
            1 if SHARED else heads,
            SIZE,
            WARPS,
            HOPPER,
        )
        prefetch(k_gain + (0 if SHARED else kv_head * SIZE), SIZE, 1, SIZE, WARPS, HOPPER)
    wait(HOPPER)

    g, d, n = tl.arange(0, LINES), tl.arange(0, BLOCK)[None, :], tl.arange(0, KEYS)[None, :]
    head = first_head + tl.minimum(g, heads - 1)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * SIZE)
    dtype = qkv.dtype.element_ty
    own = kv_head + tl.zeros_like(g)  # a copy on every line keeps all of this in one layout
    new_v = load_upto(source + (HEADS + KV_HEADS + own[:, None]) * SIZE + d, d, SIZE, BLOCK)
    new_v = cached(clip(new_v.to(tl.float32), PREP[2]), values, value_scale, dtype)
    q = prepared(
        source, head, rotation, row, q_gain, q_shift, eps, offset, HEADS, SIZE, BLOCK, PREP
    )
    source += HEADS * SIZE
    new_k = prepared(
        source, own, rotation, row, k_gain, k_shift, eps, offset, KV_HEADS, SIZE, BLOCK, PREP
    )
    new_k = cached(new_k, keys, key_scale, dtype)
    if query_scale is not None:
        q *= tl.load(query_scale + row)
    q = q.to(dtype)
    stores = (split == 0) & (share % SHARES == 0) & (g[:, None] == 0) & (d < SIZE)
    tl.store(keys + (slot + g[:, None]) * SIZE + d, new_k, mask=stores)
    tl.store(values + (slot + g[:, None]) * SIZE + d, new_v, mask=stores)

    scale *= key_scale
    own_score = scaled(tl.sum(q.to(tl.float32) * widened(new_k, tl.float32), 1), scale, RULE[0])
    own_weight = (split == 0).to(tl.float32)
    state = (
        tl.where(split == 0, own_score, LOWEST),
        tl.zeros((LINES,), tl.float32) + own_weight,
        tl.zeros((LINES, BLOCK), tl.float32) + widened(new_v, tl.float32) * own_weight,
    )
    state = sunk(state, sinks, head, split == 0)
    places = head[:, None], position, start + n, end
    state = attend(state, q, held, places, scale, slopes, block_mask, RULE, True)
    if start + KEYS < end:
        for at in range(start + KEYS, end, KEYS):
            tile = load_tile(keys, values, pages, at, end, PAGE, KEYS, SIZE, BLOCK, True)
            later = head[:, None], position, at + n, end
            state = attend(state, q, tile, later, scale, slopes, block_mask, RULE, True)

    top, total, mix = state
    total = tl.where(total == 0, 1.0, total)  # a block mask can hide a whole stretch
    means = mix * (value_scale / total)[:, None]
    out += (row * HEADS + first_head) * SIZE
    if used == 1:
        tl.store(out + g[:, None] * SIZE + d, means, mask=(g[:, None] < heads) & (d < SIZE))
    else:
        owner = row * (KV_HEADS * SHARES) + share
        # Each mean has its own copy of its weight, so that the merge needs no shuffling.
        partial += owner * splits * (2 * GROUP_BLOCK * BLOCK)
        line = partial + (split * 2 * GROUP_BLOCK + g[:, None]) * BLOCK + d
        logs = tl.broadcast_to((top + tl.log2(total))[:, None], LINES, BLOCK)
        tl.store(line, means, mask=g[:, None] < GROUP_BLOCK)
        tl.store(line + GROUP_BLOCK * BLOCK, logs, mask=g[:, None] < GROUP_BLOCK)
        if is_last(counters + owner, used):
            _merge(partial, out, used, heads, SIZE, BLOCK, GROUP_BLOCK)


def decode(
    gpu: Gpu,
    qkv: Tensor,
    prep: QKPrep,
    heads: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    out: Tensor,
) -> None:
    """Fill the rows of `out` that belong to decoding sequences, and store their keys."""
    layout, sequences = batch.device, batch.shape.sequences
    block, group = max(power_of_two(heads.head_dim), 16), heads.heads // heads.kv_heads
    group_block = min(power_of_two(group), 16)
    shares = heads.kv_heads * cdiv(group, group_block)
    tile = tiling(gpu, sequences * shares, block, qkv.itemsize)
    splits, least = tile.splits, 320 // tile.keys if sequences * shares > gpu.sm_count else 1
    if batch.shape.uneven:  # a long sequence gets many programs, and the short ones no more
        splits, least = clamp(8192 // (sequences * shares), splits, 32), 1024 // tile.keys
    lines = sequences * shares * splits * group_block if splits > 1 else 1
    partial = qkv.new_empty(lines, 2 * block, dtype=torch.float32)
    gpu.launch(
        _decode,
        (shares, splits, sequences),
        *(qkv, *cache_arguments(cache), out, partial, gpu.counters, layout.decoding),
        *(layout.lengths, layout.slots, layout.page_starts, layout.pages, splits, least),
        *prep_arguments(prep, heads),
        *rule_arguments(heads),
        HEADS=heads.heads,
        KV_HEADS=heads.kv_heads,
        SIZE=heads.head_dim,
        BLOCK=block,
        GROUP_BLOCK=group_block,
        PAGE=batch.page_size,
        KEYS=tile.keys,
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
