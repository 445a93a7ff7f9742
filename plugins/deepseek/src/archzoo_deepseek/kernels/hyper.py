"""Hyper-connections. A read is two launches, so that many SMs share one row's projection."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import launch
from archzoo.layers.triton import pdl_sync
from archzoo_deepseek.kernels.common import padded


@triton.jit(do_not_specialize=["rows"])
def _project(
    h: tl.tensor,
    fn: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For 16 rows and one split of the columns: each gate's sum, and then the sum of squares."""
    PRECISION: tl.constexpr = "ieee" if h.dtype.element_ty == tl.float32 else "tf32x3"
    pdl_sync(PDL)
    row, g = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, BLOCK_G)
    sums, squares = tl.zeros((16, BLOCK_G), tl.float32), tl.zeros((16, BLOCK_K), tl.float32)
    for start in range(0, SPLIT, BLOCK_K):
        k = tl.program_id(1) * SPLIT + start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(h + row * WIDTH + k, mask=(row < rows) & (k < WIDTH), other=0.0).to(tl.float32)
        w = tl.load(fn + g[:, None] * WIDTH + k, mask=(g[:, None] < GATES) & (k < WIDTH), other=0.0)
        sums, squares = tl.dot(x, tl.trans(w), sums, input_precision=PRECISION), squares + x * x
    sums = tl.where(g[None, :] == GATES, tl.sum(squares, 1, keep_dims=True), sums)
    target = partials + (row * tl.num_programs(1) + tl.program_id(1)) * BLOCK_G
    tl.store(target + g[None, :], sums, mask=row < rows)


@triton.jit
def _gates(sums: tl.tensor, base: tl.tensor, factor: tl.tensor, at: tl.tensor) -> tl.tensor:
    """The logits of the gates `at`, and 0 where that is -1."""
    g = tl.arange(0, sums.shape[0])
    picked = tl.sum(tl.where(at[:, None] == g[None, :], sums[None, :], 0.0), 1)
    return picked * factor + tl.load(base + at, mask=at >= 0, other=0.0)


@triton.jit
def _read(
    h: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATES: tl.constexpr,
    ROUNDS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program mixes some columns of one row. One further program makes the gates for writing."""
    BLOCK_N: tl.constexpr = triton.next_power_of_2(N)
    pdl_sync(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    s, g = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None], tl.arange(0, BLOCK_G)
    sums = tl.sum(tl.load(partials + (row * SPLITS + s) * BLOCK_G + g[None, :], s < SPLITS, 0.0), 0)
    rstd = tl.rsqrt(tl.sum(tl.where(g == GATES, sums, 0.0)) / (N * HIDDEN) + norm_eps)
    out += row * (HIDDEN + GATES - N)
    if tl.program_id(1) * BLOCK_D < HIDDEN:
        read = tl.sigmoid(_gates(sums, base, rstd * tl.load(scale), tl.where(n < N, n, -1))) + eps
        d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
        inside = (n[:, None] < N) & (d[None, :] < HIDDEN)
        x = tl.load(h + (row * N + n[:, None]) * HIDDEN + d[None, :], mask=inside, other=0.0)
        tl.store(out + d, tl.sum(x.to(tl.float32) * read[:, None], 0), mask=d < HIDDEN)
    elif ROUNDS > 0:
        logits = _gates(sums, base, rstd * tl.load(scale + 1), tl.where(n < N, N + n, -1))
        tl.store(out + HIDDEN + n, 2 * tl.sigmoid(logits), mask=n < N)
        cell, valid = n[:, None] * N + n[None, :], (n[:, None] < N) & (n[None, :] < N)
        at = tl.reshape(tl.where(valid, 2 * N + cell, -1), (BLOCK_N * BLOCK_N,))
        mix = tl.reshape(_gates(sums, base, rstd * tl.load(scale + 2), at), (BLOCK_N, BLOCK_N))
        mix = tl.where(n[None, :] < N, mix, float("-inf"))
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = tl.where(valid, mix / tl.sum(mix, 1, keep_dims=True) + eps, 0.0)
        mix = tl.where(valid, mix / (tl.sum(mix, 0, keep_dims=True) + eps), 0.0)
        for _ in range(ROUNDS - 1):
            mix = tl.where(valid, mix / (tl.sum(mix, 1, keep_dims=True) + eps), 0.0)
            mix = tl.where(valid, mix / (tl.sum(mix, 0, keep_dims=True) + eps), 0.0)
        tl.store(out + HIDDEN + N + cell, mix, mask=valid)
    elif MAGNITUDE is not None:
        logits = _gates(sums, base, rstd * tl.load(scale + 1), tl.where(n < N, N + n, -1))
        tl.store(out + HIDDEN + n, MAGNITUDE * tl.sigmoid(logits) + eps, mask=n < N)


def read(
    h: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    streams: int,
    norm_eps: float,
    eps: float,
    rounds: int,
    magnitude: float | None = None,
) -> Tensor:
    (rows, width), gates, hidden = h.shape, len(fn), h.shape[1] // streams
    block_g, block_d = padded(gates + 1), min(padded(hidden), 1024)
    block_k = max(min(padded(width), 2048 // block_g, 64), 16)
    split = triton.cdiv(width, 32 * block_k) * block_k
    splits = triton.cdiv(width, split)
    partials = h.new_empty(rows, splits, block_g, dtype=torch.float32)
    out, sizes = h.new_empty(rows, hidden + gates - streams), {"GATES": gates, "BLOCK_G": block_g}
    launch(
        _project,
        (triton.cdiv(rows, 16), splits),
        *(h, fn, partials, rows),
        WIDTH=width,
        SPLIT=split,
        BLOCK_K=block_k,
        num_stages=2,
        **sizes,
    )
    launch(
        _read,
        (rows, triton.cdiv(hidden, block_d) + (gates > streams)),
        *(h, partials, base, scale, out, float(norm_eps), float(eps)),
        N=streams,
        HIDDEN=hidden,
        ROUNDS=rounds,
        MAGNITUDE=magnitude,
        SPLITS=splits,
        BLOCK_D=block_d,
        **sizes,
    )
    return out


@triton.jit
def _write(
    h: tl.tensor,
    y: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    MIXES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(N))[:, None]
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    gates += row * (HIDDEN + N + N * N * MIXES) + HIDDEN
    total = tl.load(y + row * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
    total = total * tl.load(gates + n, mask=n < N).to(tl.float32)
    if MIXES:
        for source in tl.static_range(N):
            x = tl.load(h + (row * N + source) * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
            total += x * tl.load(gates + (1 + source) * N + n, mask=n < N).to(tl.float32)
    else:
        total += tl.load(h + (row * N + n) * HIDDEN + d, (n < N) & (d < HIDDEN)).to(tl.float32)
    tl.store(out + (row * N + n) * HIDDEN + d, total, mask=(n < N) & (d < HIDDEN))


def write(h: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    out, hidden = h.new_empty(h.shape), y.shape[1]
    block_d = min(padded(hidden), 1024)
    grid, streams = (len(h), triton.cdiv(hidden, block_d)), h.shape[1] // hidden
    sizes = {"N": streams, "HIDDEN": hidden, "MIXES": int(gates.shape[1] > hidden + streams)}
    launch(_write, grid, h, y, gates, out, **sizes, BLOCK_D=block_d)
    return out
