"""Inkling's Triton kernels. Each loads only weights and indices before it waits (PDL)."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Routing, StateBatch, launch
from archzoo.layers.triton import load_sequence, pdl_sync, pdl_trigger, pdl_wait, store_state

_TILE = 16
"""Rows. No state is longer, so only a sequence's first tile reads it."""


@triton.jit
def _history(
    rows: tl.tensor, past: tl.tensor, t: tl.tensor, valid: tl.tensor, resumes: tl.tensor
) -> Any:
    """A sequence's inputs at `t`, from their addresses. Those below 0 are in its state."""
    new = tl.load(rows, mask=valid & (t >= 0), other=0.0).to(tl.float32)
    return new + tl.load(past + t, mask=valid & (t < 0) & resumes, other=0.0)


@triton.jit(do_not_specialize=["sequences"])
def _short_conv(
    x: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    indices: tl.tuple,
    sequences: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
    SEQUENCES: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sequence s has the tiles from number `row_starts[s] // TILE + s`, or in decoding, tile s."""
    pdl_trigger(PDL)
    sequence, first = tl.program_id(0), tl.full((), 0, tl.int32)
    if TILE > 1:
        s = tl.arange(0, SEQUENCES)
        tiles = tl.load(indices.row_starts + s, mask=s < sequences, other=0) // TILE + s
        reached = (s < sequences) & (tiles <= tl.program_id(0))
        sequence = tl.max(tl.where(reached, s, 0))
        first = (tl.program_id(0) - tl.max(tl.where(reached, tiles, 0))) * TILE
    start, end, source, target = load_sequence(indices, sequence)
    count = end - start
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = ()
    for lag in tl.static_range(TAPS):
        tap = lag if HEAD_DIM > 0 else TAPS - 1 - lag
        weights += (tl.load(weight + c * TAPS + tap, mask=c < CHANNELS, other=0.0),)
    pdl_wait(PDL)
    if first < count:
        x += start * WIDTH
        past = pool + (source * CHANNELS + c + 1) * (TAPS - 1)
        t = first + tl.arange(0, TILE)[:, None].to(tl.int64)
        valid = (c < CHANNELS) & (t < count)
        y = tl.load(x + t * WIDTH + c, mask=valid, other=0.0).to(tl.float32)
        for lag in tl.static_range(TAPS):
            w = weights[lag]
            if HEAD_DIM > 0:
                own = x + t * WIDTH + CHANNELS + c // HEAD_DIM * TAPS + lag
                w += tl.load(own, mask=valid, other=0.0).to(tl.float32)
            y += w * _history(x + (t - lag) * WIDTH + c, past, t - lag, valid, source >= 0)
        tl.store(out + (start + t) * CHANNELS + c, scale * y, mask=valid)
        i = tl.arange(0, BLOCK_STATE)[:, None]
        keeps = (c < CHANNELS) & (i < TAPS - 1) & (first == 0)
        at = count - (TAPS - 1) + i
        last = _history(x + at * WIDTH + c, past, at, keeps, source >= 0)
        store_state(pool + c * (TAPS - 1) + i, target, CHANNELS * (TAPS - 1), last, keeps)


@triton.jit(do_not_specialize=["lines"])
def _distance_bias(
    x: tl.tensor,
    proj: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    RANK: tl.constexpr,
    EXTENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A line is one head of one token. The product is bound by its writes."""
    pdl_sync(PDL)
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, RANK, 16):
        k = first + tl.arange(0, 16)
        a = tl.load(x + m * RANK + k[None, :], mask=(m < lines) & (k[None, :] < RANK), other=0.0)
        b = tl.load(proj + k[:, None] * EXTENT + n, (k[:, None] < RANK) & (n < EXTENT), other=0.0)
        y = tl.dot(a, b, y, input_precision="ieee")
    tl.store(out + m * EXTENT + n, y, mask=(m < lines) & (n < EXTENT))


@triton.jit
def _route(
    logits: tl.tensor,
    chosen: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token. The ids are distinct and in range even in a padding row, which may hold NaN."""
    pdl_sync(PDL)
    row, e = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    z = tl.load(logits + row * (ROUTED + SHARED) + e, mask=e < ROUTED + SHARED, other=0.0)
    score = tl.sigmoid(z) + tl.load(bias + e, mask=e < ROUTED, other=0.0)
    score, place = tl.where(score > -1e30, score, -1e30), tl.full((BLOCK,), -1, tl.int32)
    for k in range(TOP_K):
        if chosen is None:
            best = tl.argmax(tl.where((e < ROUTED) & (place < 0), score, float("-inf")), 0)
        else:
            best = tl.load(chosen + row * TOP_K + k)
        place = tl.where(e == best, k, place)
    shared = (e >= ROUTED) & (e < ROUTED + SHARED)
    log = tl.minimum(z, 0.0) - tl.log(1 + tl.exp(-tl.abs(z)))
    log = tl.where((place >= 0) | shared, log, float("-inf"))
    share = tl.exp(log - tl.max(log))
    share *= scale * tl.load(gain) / tl.sum(share)
    if chosen is None:
        expert, at, wanted = e, row * TOP_K + place, place >= 0
    else:
        expert, at, wanted = e - ROUTED, row * SHARED + e - ROUTED, shared
    tl.store(ids + at, expert, mask=wanted)
    tl.store(weights + at, share, mask=wanted)


@triton.jit
def _l2_clip(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    limit: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK)[None, :]
    row, column = tl.program_id(0).to(tl.int64) * (HEADS * SIZE), head * SIZE + d
    inside = (head < HEADS) & (d < SIZE)
    y = tl.load(x + row + column, mask=inside, other=0.0).to(tl.float32)
    if gain is not None:
        y *= tl.load(gain + column, mask=inside, other=0.0).to(tl.float32)
    factor = tl.minimum(limit / (tl.sqrt(tl.sum(y * y, 1)) + eps), 1.0)
    tl.store(out + row + column, y * factor[:, None], mask=inside)


@triton.jit
def _depth_attention(
    current: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An online softmax over one token's sums, for one query."""
    pdl_trigger(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    query = tl.load(queries + tl.program_id(1) * HIDDEN + d, mask=d < HIDDEN, other=0.0)
    pdl_wait(PDL)
    best, total = tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.float32)
    mixed = tl.zeros((BLOCK,), tl.float32)
    for j in tl.static_range(SAVED + 1):
        source = current + row * HIDDEN if j == SAVED else sums + row * WIDTH + j * HIDDEN
        x = tl.load(source + d, mask=d < HIDDEN, other=0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)
        score = tl.sum(x * query) * rstd * HIDDEN**-0.5
        higher = tl.maximum(best, score)
        kept, share = tl.exp(best - higher), tl.exp(score - higher)
        best, total, mixed = higher, total * kept + share, mixed * kept + x * (rstd * share)
    at = (row * tl.num_programs(1) + tl.program_id(1)) * HIDDEN + d
    tl.store(out + at, mixed / total, mask=d < HIDDEN)


def short_conv(
    rows: Tensor, pool: Tensor, batch: StateBatch, weight: Tensor, head_dim: int, scale: float
) -> Tensor:
    """`head_dim` channels share a token's own taps; it is 0 if there are none."""
    channels, taps, sequences = len(weight), weight.shape[-1], len(batch.states_in)
    out, block = rows.new_empty(len(rows), channels), min(triton.next_power_of_2(channels), 256)
    tiled = batch.prefills or batch.deterministic
    launch(
        _short_conv,
        (sequences + len(rows) // _TILE * tiled, triton.cdiv(channels, block)),
        *(rows.contiguous(), weight, pool, out, float(scale)),
        *(batch.indices, sequences),
        WIDTH=rows.shape[1],
        CHANNELS=channels,
        TAPS=taps,
        HEAD_DIM=head_dim,
        TILE=_TILE if tiled else 1,
        SEQUENCES=max(triton.next_power_of_2(sequences), 256),
        BLOCK_STATE=triton.next_power_of_2(taps - 1),
        BLOCK=block,
        num_warps=4,
    )
    return out


def distance_bias(x: Tensor, proj: Tensor) -> Tensor:
    (rank, extent), lines = proj.shape, x.numel() // len(proj)
    out = x.new_empty(len(x), x.shape[1] // rank * extent)
    launch(
        _distance_bias,
        (triton.cdiv(lines, 32), triton.cdiv(extent, 256)),
        *(x.contiguous(), proj, out, lines),
        RANK=rank,
        EXTENT=extent,
        BLOCK_M=32,
        BLOCK_N=256,
        num_warps=4,
    )
    return out


def route(
    logits: Tensor, chosen: Tensor | None, bias: Tensor, gain: Tensor, top_k: int, scale: float
) -> Routing:
    rows, experts = logits.shape
    weights = logits.new_empty(rows, top_k if chosen is None else experts - len(bias))
    ids = torch.empty_like(weights, dtype=torch.int32)
    launch(
        _route,
        (rows,),
        *(logits.contiguous(), chosen, bias, gain, ids, weights, float(scale)),
        ROUTED=len(bias),
        SHARED=experts - len(bias),
        TOP_K=top_k,
        BLOCK=triton.next_power_of_2(experts),
        num_warps=1 if experts <= 1024 else 8,
    )
    return Routing(ids, weights)


def l2_clip(x: Tensor, gain: Tensor | None, size: int, limit: float, eps: float) -> Tensor:
    out, heads, block = x.new_empty(x.shape), x.shape[1] // size, triton.next_power_of_2(size)
    block_h = min(triton.next_power_of_2(heads), max(2048 // block, 1))
    launch(
        _l2_clip,
        (len(x), triton.cdiv(heads, block_h)),
        *(x.contiguous(), gain, out, float(limit), eps),
        HEADS=heads,
        SIZE=size,
        BLOCK_H=block_h,
        BLOCK=block,
        num_warps=4,
    )
    return out


def depth_attention(current: Tensor, sums: Tensor, query: Tensor, saved: int, eps: float) -> Tensor:
    rows, hidden = current.shape
    out, block = current.new_empty(rows, query.numel()), triton.next_power_of_2(hidden)
    launch(
        _depth_attention,
        (rows, query.numel() // hidden),
        *(current.contiguous(), sums.contiguous(), query, out, eps),
        HIDDEN=hidden,
        WIDTH=sums.shape[1],
        SAVED=saved,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out
