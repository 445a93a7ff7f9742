"""Qwen4's Triton kernels: its residual streams, and its n-gram layer's hash and convolution."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch, launch
from archzoo.layers.triton import load_sequence, pdl_sync, store_state

_COLUMNS = 512


@triton.jit
def _stream_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    d = tl.arange(0, BLOCK)
    gain = 1 + tl.load(weight + tl.program_id(1) * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
    pdl_sync(PDL)
    at = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * HIDDEN + d
    y = tl.load(x + at, mask=d < HIDDEN, other=0.0).to(tl.float32)
    tl.store(out + at, y * tl.rsqrt(tl.sum(y * y) / HIDDEN + eps) * gain, mask=d < HIDDEN)


@triton.jit
def _gated_mean(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (row * STREAMS + stream) * HIDDEN + d
        gate = tl.load(gates + at, mask=d < HIDDEN, other=0.0).to(tl.float32)
        total += tl.load(x + at, mask=d < HIDDEN).to(tl.float32) * tl.sigmoid(gate / STREAMS)
    tl.store(out + row * HIDDEN + d, total / STREAMS, mask=d < HIDDEN)


@triton.jit
def _gated_add(
    h: tl.tensor,
    branch: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = row * STREAMS + tl.program_id(2)
    share = 2 * tl.sigmoid(tl.load(gates + line).to(tl.float32) / STREAMS)
    y = share * tl.load(branch + row * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
    y += tl.load(h + line * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
    tl.store(out + line * HIDDEN + d, y, mask=d < HIDDEN)


@triton.jit
def _gated_value(
    keys: tl.tensor,
    queries: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    floor: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at = (row * tl.num_programs(1) + tl.program_id(1)) * HIDDEN + d
    k = tl.load(keys + at, mask=d < HIDDEN, other=0.0).to(tl.float32)
    q = tl.load(queries + at, mask=d < HIDDEN, other=0.0).to(tl.float32)
    score = tl.sum(k * q) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), floor))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    v = tl.load(value + row * HIDDEN + d, mask=d < HIDDEN).to(tl.float32)
    tl.store(out + at, gate * v, mask=d < HIDDEN)


@triton.jit
def _id_at(
    ids: tl.tensor, past: tl.tensor, t: tl.tensor, valid: tl.tensor, resumes: tl.tensor
) -> Any:
    """-1 before the sequence. Rows below 0 are in the state, which ends at `past`."""
    old = tl.load(past + t, mask=valid & (t < 0) & resumes, other=0.0).to(tl.int64) - 1
    return tl.where(t >= 0, tl.load(ids + t, mask=valid & (t >= 0), other=0).to(tl.int64), old)


@triton.jit(do_not_specialize=["end"])
def _ngram_hash(
    ids: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    end: tl.tensor,
    indices: tl.tuple,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_REACH: tl.constexpr,
    BLOCK_H: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a sequence. Each length of n-gram has `HEADS` heads."""
    pdl_sync(PDL)
    start, stop, source, target = load_sequence(indices, tl.program_id(0))
    count = (stop - start).to(tl.int32)
    ids, past, h = ids + start, pool + (source + 1) * REACH, tl.arange(0, BLOCK_H)[None, :]
    for first in range(0, count, TILE):
        t = first + tl.arange(0, TILE)[:, None]
        mixed = _id_at(ids, past, t, t < count, source >= 0) * tl.load(multipliers)
        ended = t < 0
        for lag in tl.static_range(1, REACH + 1):
            token = _id_at(ids, past, t - lag, t < count, source >= 0)
            ended |= (token == end) | (token < 0)
            mixed ^= tl.where(ended, end, token) * tl.load(multipliers + lag)
            head = (lag - 1) * HEADS + h
            row = mixed % tl.load(sizes + head, h < HEADS, 1) + tl.load(offsets + head, h < HEADS)
            tl.store(out + (start + t) * (REACH * HEADS) + head, row, (t < count) & (h < HEADS))
    i = tl.arange(0, BLOCK_REACH)
    keeps = i < REACH
    last = _id_at(ids, past, count - REACH + i, keeps, source >= 0) + 1
    store_state(pool + i, target, REACH, last.to(tl.float32), keeps)


@triton.jit
def _input_at(
    x: tl.tensor,
    past: tl.tensor,
    t: tl.tensor,
    valid: tl.tensor,
    resumes: tl.tensor,
    CHANNELS: tl.constexpr,
) -> Any:
    at = t.to(tl.int64) * CHANNELS
    new = tl.load(x + at, mask=valid & (t >= 0), other=0.0).to(tl.float32)
    return new + tl.load(past + at, mask=valid & (t < 0) & resumes, other=0.0)


@triton.jit
def _dilated_conv(
    x: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    indices: tl.tuple,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_REACH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK` channels of a sequence."""
    REACH: tl.constexpr = (TAPS - 1) * STEP
    pdl_sync(PDL)
    start, stop, source, target = load_sequence(indices, tl.program_id(0))
    count = (stop - start).to(tl.int32)
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, past = x + start * CHANNELS + c, pool + (source + 1) * (REACH * CHANNELS) + c
    for first in range(0, count, TILE):
        t = first + tl.arange(0, TILE)[:, None]
        valid, y = (t < count) & (c < CHANNELS), tl.zeros((TILE, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            w = tl.load(weight + c * TAPS + tap, mask=c < CHANNELS, other=0.0).to(tl.float32)
            y += w * _input_at(rows, past, t - REACH + tap * STEP, valid, source >= 0, CHANNELS)
        tl.store(out + (start + t) * CHANNELS + c, y * tl.sigmoid(y), mask=valid)
    i = tl.arange(0, BLOCK_REACH)[:, None]
    keeps = (i < REACH) & (c < CHANNELS)
    last = _input_at(rows, past, count - REACH + i, keeps, source >= 0, CHANNELS)
    store_state(pool + i * CHANNELS + c, target, REACH * CHANNELS, last, keeps)


def stream_norm(x: Tensor, weight: Tensor, hidden: int, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(hidden)
    grid, warps = (len(x), len(weight) // hidden), min(max(block // 512, 1), 16)
    arguments = x.contiguous(), weight, out, float(eps)
    launch(_stream_norm, grid, *arguments, HIDDEN=hidden, BLOCK=block, num_warps=warps)
    return out


def gated_mean(x: Tensor, gates: Tensor, streams: int) -> Tensor:
    out = x.new_empty(len(x), hidden := x.shape[1] // streams)
    sizes = {"STREAMS": streams, "HIDDEN": hidden, "BLOCK": _COLUMNS}
    grid = len(x), triton.cdiv(hidden, _COLUMNS)
    launch(_gated_mean, grid, x.contiguous(), gates.contiguous(), out, **sizes, num_warps=2)
    return out


def gated_add(h: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
    out, hidden, streams = h.new_empty(h.shape), branch.shape[1], gates.shape[1]
    sizes = {"STREAMS": streams, "HIDDEN": hidden, "BLOCK": 2 * _COLUMNS}
    grid = len(h), triton.cdiv(hidden, 2 * _COLUMNS), streams
    inputs = (tensor.contiguous() for tensor in (h, branch, gates))
    launch(_gated_add, grid, *inputs, out, **sizes, num_warps=4)
    return out


def gated_value(keys: Tensor, queries: Tensor, value: Tensor, floor: float) -> Tensor:
    out, block = keys.new_empty(keys.shape), triton.next_power_of_2(hidden := value.shape[1])
    grid, warps = (len(keys), keys.shape[1] // hidden), min(max(block // 512, 1), 16)
    inputs = (tensor.contiguous() for tensor in (keys, queries, value))
    launch(_gated_value, grid, *inputs, out, floor, HIDDEN=hidden, BLOCK=block, num_warps=warps)
    return out


def ngram_hash(
    ids: Tensor,
    pool: Tensor,
    batch: StateBatch,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    end: int,
) -> Tensor:
    """Padding rows get zeros, since they are looked up too."""
    out, reach = ids.new_zeros(len(ids), len(sizes), dtype=torch.int32), pool.shape[1]
    launch(
        _ngram_hash,
        (len(batch.states_in),),
        *(ids, pool, out, multipliers, sizes, offsets, end),
        batch.indices,
        REACH=reach,
        HEADS=len(sizes) // reach,
        BLOCK_REACH=triton.next_power_of_2(reach),
        BLOCK_H=triton.next_power_of_2(len(sizes) // reach),
        TILE=128 if batch.prefills else 1,
        num_warps=8 if batch.prefills else 1,
    )
    return out


def dilated_conv(x: Tensor, pool: Tensor, batch: StateBatch, weight: Tensor, step: int) -> Tensor:
    out, (_, reach, channels) = x.new_empty(x.shape), pool.shape
    tile, block = (64, 64) if batch.prefills or batch.deterministic else (1, 256)
    launch(
        _dilated_conv,
        (len(batch.states_in), triton.cdiv(channels, block)),
        *(x.contiguous(), pool, out, weight, batch.indices),
        CHANNELS=channels,
        TAPS=weight.shape[-1],
        STEP=step,
        BLOCK_REACH=triton.next_power_of_2(reach),
        BLOCK=block,
        TILE=tile,
        num_warps=4,
    )
    return out
