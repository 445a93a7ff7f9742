"""Attention for sequences with many new tokens, over the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import Heads, LayerCache
from archzoo.kernels.triton.card import Card, power_of_two
from archzoo.kernels.triton.common import load_upto, signal, wait
from archzoo.kernels.triton.softmax import LOWEST, attend, load_tile, rule_arguments


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def tiling(card: Card, block: int, item: int) -> Tiling:
    """For heads padded to `block` elements of `item` bytes."""
    if item > 2:
        return Tiling(32, 16 if block > 128 else 32, 4, 1)
    if block > 128:
        return Tiling(64, 32, 4, 2)
    return Tiling(64, 64, 4, 3 if card.hopper else 2)


@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    decoding: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    block_mask: tl.tensor,
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes one head and a tile of one sequence's queries; the longest go first."""
    WINDOW: tl.constexpr = RULE[1]
    WINDOWED: tl.constexpr = WINDOW is not None
    signal(HOPPER)
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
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
    keys += (head // GROUP).to(tl.int64) * head_stride
    values += (head // GROUP).to(tl.int64) * head_stride
    wait(HOPPER)

    first_row += tile * QUERIES
    first = length - (end_row - first_row)
    end = tl.minimum(first + QUERIES, length)
    row, d = first_row + tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    position = tl.minimum(first + tl.arange(0, QUERIES)[:, None], length - 1)
    at = (tl.minimum(row, end_row - 1).to(tl.int64) * HEADS + head) * SIZE + d
    q = load_upto(queries + at, d, SIZE, BLOCK)
    state = (
        tl.full((QUERIES,), LOWEST, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, BLOCK), tl.float32),
    )
    n = tl.arange(0, KEYS)[None, :]
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // KEYS * KEYS
    diagonal = first // KEYS * KEYS
    for start in range(oldest, diagonal, KEYS):
        k, v = load_tile(keys, values, pages, start, end, PAGE, KEYS, SIZE, BLOCK, False)
        state = attend(
            state,
            q,
            k,
            v,
            head,
            position,
            start + n,
            end,
            scale,
            slopes,
            block_mask,
            RULE,
            WINDOWED,
        )
    for start in tl.range(diagonal, end, KEYS, num_stages=1):
        k, v = load_tile(keys, values, pages, start, end, PAGE, KEYS, SIZE, BLOCK, True)
        state = attend(
            state,
            q,
            k,
            v,
            head,
            position,
            start + n,
            position + 1,
            scale,
            slopes,
            block_mask,
            RULE,
            True,
        )
    tl.store(out + at, state[2] / state[1][:, None], mask=(row < end_row) & (d < SIZE))


def prefill(
    card: Card, queries: Tensor, heads: Heads, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    """Fill the rows of `out` that belong to sequences that are not decoding."""
    layout, shape = batch.device, batch.shape
    block = max(power_of_two(heads.size), 16)
    tile = tiling(card, block, queries.itemsize)
    tiles = (shape.rows - 1) // tile.queries + shape.sequences
    card.launch(
        _prefill,
        (tiles * heads.queries,),
        *(queries, *cache[:2], out, layout.decoding, layout.row_starts, layout.lengths),
        *(layout.page_starts, layout.pages, shape.sequences, cache.keys.stride(0)),
        *rule_arguments(heads),
        HEADS=heads.queries,
        GROUP=heads.queries // heads.keys,
        SIZE=heads.size,
        BLOCK=block,
        PAGE=batch.page_size,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
