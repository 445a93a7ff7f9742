"""Attention for decoding rows that continue one another, as a draft's proposals do.

Some rows of a chain share a program, so their keys are read once and not once for each.
"""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, cdiv
from archzoo.kernels.triton.attention.decode import tiling
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    attend,
    cache_arguments,
    load_tile,
    rule_arguments,
    sunk,
)
from archzoo.kernels.triton.attention.split_kv import Parts, leave, merge
from archzoo.kernels.triton.common import signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two

_USUAL_CHAIN = 4


@triton.jit(do_not_specialize=["splits"])
def _chains(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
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
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LINES: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes up to `ROWS` rows of a chain, `PACK` heads of each, and a stretch of keys."""
    WINDOW: tl.constexpr = RULE[1]
    ROWS: tl.constexpr = LINES // PACK
    PACKS: tl.constexpr = (GROUP + PACK - 1) // PACK
    signal(HOPPER)
    share, split, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    link, ahead, rows = tl.load(links + first_row), tl.arange(0, ROWS), tl.load(decoding)
    following = tl.load(links + first_row + ahead, mask=first_row + ahead < rows, other=-1)
    count, first = (
        tl.sum((following == link + ahead).to(tl.int32)),
        tl.load(lengths + first_row) - 1,
    )
    oldest = 0 if WINDOW is None else tl.maximum(first - WINDOW + 1, 0) // KEYS * KEYS
    tiles = tl.maximum(tl.cdiv(first + count - oldest, KEYS), 1)
    stretch = tl.cdiv(tiles, splits)
    used = tl.cdiv(tiles, stretch)
    if (link % ROWS != 0) | (count == 0) | (split >= used):
        return
    start = oldest + split * stretch * KEYS
    end = tl.minimum(start + stretch * KEYS, first + count)
    pages += tl.load(page_starts + first_row + count - 1)
    keys += (share // PACKS).to(tl.int64) * head_stride
    values += (share // PACKS).to(tl.int64) * head_stride
    wait(HOPPER)

    line, d = tl.arange(0, LINES)[:, None], tl.arange(0, BLOCK)[None, :]
    step, member = tl.minimum(line // PACK, count - 1), share % PACKS * PACK + line % PACK
    head = share // PACKS * GROUP + tl.minimum(member, GROUP - 1)
    real, owner = (line // PACK < count) & (member < GROUP), (first_row + step) * HEADS + head
    q = tl.load(queries + owner * SIZE + d, mask=real & (d < SIZE), other=0.0)
    state = (
        tl.full((LINES,), LOWEST, tl.float32),
        tl.zeros((LINES,), tl.float32),
        tl.zeros((LINES, BLOCK), tl.float32),
    )
    scale *= key_scale
    n = tl.arange(0, KEYS)[None, :]
    for at in range(start, end, KEYS):
        tile = load_tile(keys, values, pages, at, end, PAGE, KEYS, SIZE, BLOCK, True)
        places = head, first + step, at + n, first + step + 1
        state = attend(state, q, tile, places, scale, slopes, block_mask, RULE, True)
    state = sunk(state, sinks, tl.reshape(head, (LINES,)), split == 0)
    place = owner, split, used, splits
    leave(state, value_scale, out + owner * SIZE, (means, logs, counts), place, real, SIZE)


def chains(
    gpu: Gpu, queries: Tensor, heads: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    """Fill the rows of `out` that belong to decoding sequences, whose keys are stored already."""
    layout, sequences = batch.device, batch.shape.sequences
    block, group = max(power_of_two(heads.head_dim), 16), heads.heads // heads.kv_heads
    most = 64 if block * queries.itemsize <= 256 and queries.itemsize == 2 else 32
    pack = min(power_of_two(group), most // _USUAL_CHAIN)
    shares = heads.kv_heads * cdiv(group, pack)
    tile = tiling(gpu, cdiv(power_of_two(sequences), _USUAL_CHAIN) * shares, block, out.itemsize)
    splits = clamp(tile.splits, 8 if batch.shape.uneven else 1, 32)
    parts = Parts.empty(queries, sequences * heads.heads, splits, heads.head_dim)
    gpu.launch(
        _chains,
        (shares, splits, sequences),
        *(queries, *cache_arguments(cache), out, *parts, layout.decoding, layout.links),
        *(layout.lengths, layout.page_starts, layout.pages, splits),
        *rule_arguments(heads),
        HEADS=heads.heads,
        GROUP=group,
        SIZE=heads.head_dim,
        BLOCK=block,
        PAGE=batch.page_size,
        LINES=max(pack * _USUAL_CHAIN, 16),
        PACK=pack,
        KEYS=tile.keys,
        num_warps=4,
        num_stages=tile.stages,
    )
    merge(gpu, parts, out, heads.head_dim)
