"""A head's norm and RoPE, and the lightning indexer's scores."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Paged, launch
from archzoo.layers.triton import pdl_sync
from archzoo_deepseek.kernels import common
from archzoo_deepseek.kernels.common import dot, entries, padded, tile_lengths


@triton.jit
def _rotate(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    r = d - FIRST
    rotated, valid = (r >= 0) & (r < 2 * PAIRS), (head < HEADS) & (d < DIM)
    if INTERLEAVED:
        second, pair, partner = r % 2 == 1, r // 2, (r ^ 1) + FIRST
    else:
        second = r >= PAIRS
        pair, partner = tl.where(second, r - PAIRS, r), tl.where(second, d - PAIRS, d + PAIRS)
    start = (row * HEADS + head) * DIM
    own = tl.load(x + start + d, mask=valid, other=0.0).to(tl.float32)
    other = tl.load(x + start + partner, mask=valid & rotated, other=0.0).to(tl.float32)
    cos = tl.load(table + row * (2 * PAIRS) + pair, mask=rotated, other=1.0)
    sin = tl.load(table + row * (2 * PAIRS) + PAIRS + pair, mask=rotated, other=0.0)
    if eps is not None:
        if CENTERED:
            mean = tl.sum(own, 1, keep_dims=True) / DIM
            own, other = tl.where(valid, own - mean, 0.0), other - mean
        rstd = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + eps)
        own, other = own * rstd, other * rstd
    if gamma is not None:
        own *= tl.load(gamma + d, mask=d < DIM, other=0.0).to(tl.float32) + offset
        other *= tl.load(gamma + partner, mask=rotated, other=0.0).to(tl.float32) + offset
        if beta is not None:
            own += tl.load(beta + d, mask=d < DIM, other=0.0).to(tl.float32)
            other += tl.load(beta + partner, mask=rotated, other=0.0).to(tl.float32)
    tl.store(out + start + d, own * cos + other * tl.where(second, sin, -sin) * SIGN, mask=valid)


def rotate(
    x: Tensor,
    table: Tensor,
    norm: tuple[Any, ...],
    head_dim: int,
    first: int,
    interleaved: bool,
    sign: int,
) -> Tensor:
    out, heads, block_d = x.new_empty(x.shape), x.shape[1] // head_dim, padded(head_dim)
    block_h = min(triton.next_power_of_2(heads), max(1024 // block_d, 1))
    launch(
        _rotate,
        (len(x), triton.cdiv(heads, block_h)),
        *(x, table, out, *norm),
        HEADS=heads,
        DIM=head_dim,
        FIRST=first,
        PAIRS=table.shape[1] // 2,
        INTERLEAVED=interleaved,
        SIGN=sign,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
    )
    return out


@triton.jit
def _lightning_scores(
    q: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    pool: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    lengths: tl.tensor,
    GEOMETRY: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes up to `ROWS` rows of one sequence, and one split of its keys."""
    DIM: tl.constexpr = GEOMETRY[1]
    pdl_sync(PDL)
    row, r = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    counts = tile_lengths(page_starts, lengths, r, ROWS) // GEOMETRY[3]
    count = tl.max(counts)
    split_size = tl.cdiv(tl.cdiv(count, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    start = tl.program_id(1) * split_size
    if (count <= TOP_K) | (start >= count):
        return
    m, d = tl.arange(0, ROWS * BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    live = (m % BLOCK_H < HEADS) & (row + m // BLOCK_H < tl.num_programs(0))
    head = (row + m // BLOCK_H) * HEADS + m % BLOCK_H
    queries = tl.load(q + head[:, None] * DIM + d, mask=live[:, None] & (d < DIM), other=0.0)
    if weights is not None:
        gains = tl.load(weights + head, mask=live, other=0.0).to(tl.float32)
    pages += tl.load(page_starts + row)
    for at in range(start, tl.minimum(start + split_size, count), BLOCK_N):
        j = at + tl.arange(0, BLOCK_N)
        keys = entries(pool, pages, tl.minimum(j, count - 1), GEOMETRY)
        k = tl.load(keys[:, None] + d, mask=d < DIM, other=0.0)
        products = tl.maximum(dot(k, tl.trans(queries)), 0.0)
        if weights is not None:
            products *= gains[None, :]
        total = tl.sum(tl.reshape(products, (BLOCK_N, ROWS, BLOCK_H)), 2)
        target = scores + (row + r[None, :]) * width + j[:, None]
        tl.store(target, total, mask=j[:, None] < counts[None, :])


def lightning_scores(
    q: Tensor, keys: Paged, weights: Tensor | None, scores: Tensor, top_k: int
) -> None:
    heads, block_d = q.shape[1] // keys.pool.shape[2], padded(keys.pool.shape[2])
    block_h = max(triton.next_power_of_2(heads), 2 if keys.prefills else 16)
    columns = min(128, (32 << 10) // (block_d * q.itemsize))
    rows = max(columns // block_h, 1) if keys.prefills else 1
    launch(
        _lightning_scores,
        common.score_grid(keys, rows),
        *(q, weights, scores, scores.stride(0), *keys[:4]),
        GEOMETRY=common.geometry(keys),
        TOP_K=top_k,
        HEADS=heads,
        ROWS=rows,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        BLOCK_N=64 if q.itemsize == 2 else 16,
        num_stages=3 if q.itemsize == 2 and block_d <= 128 else 2,
    )
