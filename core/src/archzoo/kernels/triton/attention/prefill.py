"""Attention for sequences with many new tokens, over the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    attend,
    cache_arguments,
    load_tile,
    rule_arguments,
    sunk,
)
from archzoo.kernels.triton.common import signal, wait
from archzoo.kernels.triton.gpu import Gpu, power_of_two


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiling(gpu: Gpu, block: int, item: int) -> Tiling:
    """For heads padded to `block` elements of `item` bytes."""
    if item > 2:
        return Tiling(32, 16 if block > 128 else 32, 4, 1)
    if block > 128:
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
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LINES: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes a tile of one sequence's tokens, and `PACK` heads of one group for each.

    The tiles with the most keys go first.
    """
    WINDOW: tl.constexpr = RULE[1]
    WINDOWED: tl.constexpr = WINDOW is not None
    QUERIES: tl.constexpr = LINES // PACK
    PACKS: tl.constexpr = (GROUP + PACK - 1) // PACK
    SHARES: tl.constexpr = HEADS // GROUP * PACKS
    signal(HOPPER)
    share, tile = tl.program_id(0) % SHARES, tl.program_id(0) // SHARES
    kv_head = (share // PACKS).to(tl.int64)
    s = tl.arange(0, SEQUENCES)
    prefills = (s >= tl.load(decoding)) & (s < sequences)
    sizes = tl.load(row_starts + s + 1, prefills, 0) - tl.load(row_starts + s, prefills, 0)
    tile_ends = tl.cumsum(tl.cdiv(sizes, QUERIES))
    sequence = tl.sum((tile_ends <= tile).to(tl.int32))
    if sequence >= sequences:
        wait(HOPPER)
        return
    tile = tl.sum(tl.where(s == sequence, tile_ends, 0)) - 1 - tile
    first_row, end_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    length = tl.load(lengths + sequence)
    pages += tl.load(page_starts + sequence)
    keys += kv_head * head_stride
    values += kv_head * head_stride
    wait(HOPPER)

    first_row += tile * QUERIES
    first = length - (end_row - first_row)
    end = tl.minimum(first + QUERIES, length)
    line, d = tl.arange(0, LINES)[:, None], tl.arange(0, BLOCK)[None, :]
    row, position = first_row + line // PACK, tl.minimum(first + line // PACK, length - 1)
    member = share % PACKS if PACK == 1 else share % PACKS * PACK + line % PACK
    head = share // PACKS * GROUP + tl.minimum(member, GROUP - 1)
    at = (row.to(tl.int64) * HEADS + head) * SIZE + d
    real = (row < end_row) & (member < GROUP) & (d < SIZE)
    q = tl.load(queries + at, mask=real, other=0.0)
    state = (
        tl.full((LINES,), LOWEST, tl.float32),
        tl.zeros((LINES,), tl.float32),
        tl.zeros((LINES, BLOCK), tl.float32),
    )
    scale *= key_scale
    n = tl.arange(0, KEYS)[None, :]
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // KEYS * KEYS
    diagonal = first // KEYS * KEYS
    for start in range(oldest, diagonal, KEYS):
        held = load_tile(keys, values, pages, start, end, PAGE, KEYS, SIZE, BLOCK, False)
        places = head, position, start + n, end
        state = attend(state, q, held, places, scale, slopes, block_mask, RULE, WINDOWED)
    for start in tl.range(diagonal, end, KEYS, num_stages=1):
        held = load_tile(keys, values, pages, start, end, PAGE, KEYS, SIZE, BLOCK, True)
        edge = head, position, start + n, position + 1
        state = attend(state, q, held, edge, scale, slopes, block_mask, RULE, True)
    state = sunk(state, sinks, tl.reshape(head + tl.zeros_like(line), (LINES,)), True)
    tl.store(out + at, state[2] * (value_scale / state[1])[:, None], mask=real)


def prefill(
    gpu: Gpu,
    queries: Tensor,
    heads: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    skip: Tensor,
    out: Tensor,
    pack: bool = False,
) -> None:
    """Fill the rows of `out` that belong to sequences from number `skip[0]` on.

    With `pack`, the heads of a group share a program, which suits sequences with few new tokens.
    """
    layout, shape = batch.device, batch.shape
    block, group = max(power_of_two(heads.head_dim), 16), heads.heads // heads.kv_heads
    tile, packed = (
        tiling(gpu, block, queries.itemsize),
        min(power_of_two(group), 16) if pack else 1,
    )
    tiles = (shape.rows - 1) // (tile.queries // packed) + shape.sequences
    gpu.launch(
        _prefill,
        (tiles * heads.kv_heads * cdiv(group, packed),),
        *(queries, *cache_arguments(cache), out, skip, layout.row_starts, layout.lengths),
        *(layout.page_starts, layout.pages, shape.sequences),
        *rule_arguments(heads),
        HEADS=heads.heads,
        GROUP=group,
        SIZE=heads.head_dim,
        BLOCK=block,
        PAGE=batch.page_size,
        LINES=tile.queries,
        PACK=packed,
        KEYS=tile.keys,
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
