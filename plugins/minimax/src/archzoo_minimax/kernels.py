"""The block indexer's scores, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Paged, launch
from archzoo.layers.triton import pdl_sync
from archzoo_deepseek.kernels import common
from archzoo_deepseek.kernels.common import dot, entries, padded, tile_lengths


@triton.jit
def _block_scores(
    q: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    pool: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    lengths: tl.tensor,
    GEOMETRY: tl.constexpr,
    TOP_K: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    LOCAL: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes up to `ROWS` rows of one sequence, and one split of its blocks."""
    DIM: tl.constexpr = GEOMETRY[1]
    pdl_sync(PDL)
    row, m = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS * BLOCK_H)
    own = tl.where(m % BLOCK_H < HEADS, tile_lengths(page_starts, lengths, m // BLOCK_H, ROWS), 0)
    length, counts = tl.max(own), tl.cdiv(own, KEY_BLOCK)
    count = tl.cdiv(length, KEY_BLOCK)
    split_size = tl.cdiv(count, tl.num_programs(1))
    start = tl.program_id(1) * split_size
    if (count <= TOP_K) | (start >= count):
        return
    head = (row + m // BLOCK_H) * HEADS + m % BLOCK_H
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    queries = tl.load(q + head[:, None] * DIM + d, mask=(own[:, None] > 0) & (d < DIM), other=0.0)
    pages += tl.load(page_starts + row)
    for block in range(start, tl.minimum(start + split_size, count)):
        best = tl.full((ROWS * BLOCK_H,), float("-inf"), tl.float32)
        for part in range(0, KEY_BLOCK, BLOCK_N):
            # Past the block's end its last key repeats, which changes no maximum.
            j = block * KEY_BLOCK + tl.minimum(part + n, KEY_BLOCK - 1)
            keys = entries(pool, pages, tl.minimum(j, length - 1), GEOMETRY)
            k = tl.load(keys[:, None] + d, mask=d < DIM, other=0.0)
            products = tl.where(j[None, :] < own[:, None], dot(queries, tl.trans(k)), float("-inf"))
            best = tl.maximum(best, tl.max(products, 1))
        best = tl.where(counts - block <= LOCAL, float("inf"), best)
        tl.store(scores + head * width + block, best, mask=block < counts)


def block_scores(
    q: Tensor, keys: Paged, scores: Tensor, top_k: int, block: int, local: int
) -> None:
    heads, block_d = scores.shape[1], padded(keys.pool.shape[2])
    block_h = max(triton.next_power_of_2(heads), 1 if keys.prefills else 16)
    side = min(128, (32 << 10) // (block_d * q.itemsize))
    rows = max(side // 2 // block_h, 1) if keys.prefills else 1
    launch(
        _block_scores,
        common.score_grid(keys, rows),
        *(q, scores, scores.stride(1), *keys[:4]),
        GEOMETRY=common.geometry(keys),
        TOP_K=top_k,
        KEY_BLOCK=block,
        LOCAL=local,
        HEADS=heads,
        ROWS=rows,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        BLOCK_N=min(padded(block), side),
        num_stages=3 if q.itemsize == 2 and block_d <= 128 else 2,
    )
