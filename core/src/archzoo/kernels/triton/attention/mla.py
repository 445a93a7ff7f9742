"""Latent attention: all heads attend to one cached vector for each token.

So many heads share a key that one token can fill a tile, and one kernel serves decode and prefill.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch, Shape
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.reference.mla import cache_scale
from archzoo.kernels.specs import Latent, LayerCache, Packed, cdiv
from archzoo.kernels.triton.attention.mla_absorb import absorb_and_store, expand
from archzoo.kernels.triton.attention.online_softmax import LOG2_E, LOWEST, widened
from archzoo.kernels.triton.attention.split_kv import Parts, leave, merge
from archzoo.kernels.triton.common import dot, signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two

MAX_SPLITS = 64


class Tiling(NamedTuple):
    lines: int
    """The (token, head) pairs of a program."""
    keys: int
    warps: int
    stages: int


def tiling(gpu: Gpu, spec: Latent, item: int, prefills: bool) -> Tiling:
    """For elements of `item` bytes."""
    if item > 2:
        return Tiling(16, 16, 4, 1)
    if gpu.large_tiles and (spec.heads > 32 or prefills or gpu.batch_invariant):
        # sm_100 passes more operands through shared memory, which leaves less for wide keys.
        return Tiling(64, 32, 8, 3 if spec.turned <= 64 or gpu.capability == 90 else 2)
    return Tiling(16, 32, 4, 2)


def _splits(gpu: Gpu, shape: Shape, programs: int) -> int:
    """The most programs that share a tile's keys. It changes only at powers of two."""
    if gpu.batch_invariant:
        return 1
    wanted = gpu.sm_count * (8 if shape.uneven and not shape.prefills else 1)
    return clamp(wanted // power_of_two(programs), 1, MAX_SPLITS)


@triton.jit(do_not_specialize=["sequences", "splits"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    key_scale: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    counts: tl.tensor,
    row_starts: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
    R_BLOCK: tl.constexpr,
    T_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LINES: tl.constexpr,
    PACK: tl.constexpr,
    KEYS: tl.constexpr,
    SEQUENCES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes a tile of one sequence's tokens, `PACK` heads of each, and a stretch of keys.

    With one split, the result goes over the queries, which no other program reads.
    """
    QUERIES: tl.constexpr = LINES // PACK
    PACKS: tl.constexpr = (HEADS + PACK - 1) // PACK
    WIDTH: tl.constexpr = RANK + TURNED
    signal(HOPPER)
    pack, tile, split = tl.program_id(0) % PACKS, tl.program_id(0) // PACKS, tl.program_id(1)
    s = tl.arange(0, SEQUENCES)
    given = s < sequences
    sizes = tl.load(row_starts + s + 1, given, 0) - tl.load(row_starts + s, given, 0)
    tile_ends = tl.cumsum(tl.cdiv(sizes, QUERIES))
    sequence = tl.sum((tile_ends <= tile).to(tl.int32))
    if sequence >= sequences:
        wait(HOPPER)
        return
    tile = tl.sum(tl.where(s == sequence, tile_ends, 0)) - 1 - tile  # the longest goes first
    first_row = tl.load(row_starts + sequence) + tile * QUERIES
    end_row, length = tl.load(row_starts + sequence + 1), tl.load(lengths + sequence)
    first = length - (end_row - first_row)
    seen = tl.minimum(first + QUERIES, length)
    stretch = tl.cdiv(tl.cdiv(seen, KEYS), splits) * KEYS
    start, end = split * stretch, tl.minimum((split + 1) * stretch, seen)
    if start >= seen:
        return
    pages += tl.load(page_starts + sequence)
    wait(HOPPER)

    line, n = tl.arange(0, LINES)[:, None], tl.arange(0, KEYS)
    r, t = tl.arange(0, R_BLOCK)[None, :], tl.arange(0, T_BLOCK)[None, :]
    row, head, position = first_row + line // PACK, pack * PACK + line % PACK, first + line // PACK
    real, owner = (row < end_row) & (head < HEADS), row.to(tl.int64) * HEADS + head
    q = tl.load(queries + owner * WIDTH + r, mask=real & (r < RANK), other=0.0)
    q_turned = tl.load(queries + owner * WIDTH + RANK + t, mask=real & (t < TURNED), other=0.0)
    top, total = tl.full((LINES,), LOWEST, tl.float32), tl.zeros((LINES,), tl.float32)
    mix = tl.zeros((LINES, R_BLOCK), tl.float32)
    scale *= key_scale * LOG2_E
    # Read a turn ahead, or the pipeline would spend one of its stages on it.
    coming = tl.load(pages + start // PAGE)
    for at in range(start, end, KEYS):
        page, coming = coming, tl.load(pages + tl.minimum(at + KEYS, end - 1) // PAGE)
        held = keys + (page.to(tl.int64) * PAGE + at % PAGE) * WIDTH + n[:, None] * WIDTH
        written = at + n[:, None] < end
        k = widened(tl.load(held + r, mask=written & (r < RANK), other=0.0), q.dtype)
        k_turned = tl.load(held + RANK + t, mask=written & (t < TURNED), other=0.0)
        nothing = tl.zeros((LINES, KEYS), tl.float32)
        scores = dot(q, tl.trans(k), nothing) * scale
        scores += dot(q_turned, tl.trans(widened(k_turned, q.dtype)), nothing) * scale
        # Past a branch, Triton does not see one product feed the next, which would make it give
        # each warp group all of the first to compute.
        if at + KEYS > first:
            scores = tl.where(at + n[None, :] <= position, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        mix = dot(weights.to(k.dtype), k, mix * fade[:, None])

    parts, place = (means, logs, counts), (owner, split, tl.cdiv(seen, stretch), splits)
    leave((top, total, mix), key_scale, queries + owner * WIDTH, parts, place, real, RANK)


def attend(
    gpu: Gpu, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
) -> Tensor:
    """Every row's vector is stored a launch before any row attends."""
    weight = spec.weight
    if isinstance(weight, Packed) and weight.order is not None:
        spec = spec._replace(weight=dense(weight, q.dtype))
    queries = absorb_and_store(gpu, q, kv, spec, cache, batch)
    layout, shape, (rows, heads, width) = batch.device, batch.shape, queries.shape
    tile = tiling(gpu, spec, q.itemsize, shape.prefills)
    pack = min(power_of_two(heads), tile.lines)
    tiles = min(rows, (rows - 1) // (tile.lines // pack) + shape.sequences)
    programs = tiles * cdiv(heads, pack)
    splits, block = _splits(gpu, shape, programs), max(power_of_two(spec.rank), 16)
    parts = Parts.empty(q, rows * heads, splits, spec.rank)
    gpu.launch(
        _attend,
        (programs, splits),
        *(queries, cache.keys, cache_scale(cache), *parts, layout.row_starts, layout.lengths),
        *(layout.page_starts, layout.pages, shape.sequences, splits, float(spec.scale)),
        HEADS=heads,
        RANK=spec.rank,
        TURNED=spec.turned,
        R_BLOCK=block,
        T_BLOCK=max(power_of_two(spec.turned), 16),
        PAGE=batch.page_size,
        LINES=tile.lines,
        PACK=pack,
        KEYS=min(tile.keys, batch.page_size),
        SEQUENCES=MAX_SEQUENCES,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    merge(gpu, parts, queries, width)
    return expand(gpu, queries, spec)
