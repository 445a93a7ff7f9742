"""Mamba-2's Triton kernels: a decode step, a chunked prefill, and the grouped RMSNorm.

With programmatic dependent launch (PDL), each loads only weights, indices and earlier steps' states
before it waits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch, launch
from archzoo.layers.triton import (
    dot_as,
    is_decoding,
    load_decode,
    load_sequence,
    load_state,
    pdl_sync,
    pdl_trigger,
    pdl_wait,
    softplus,
    store_state,
)


@triton.jit
def _time_step(dt: tl.tensor, bias: tl.tensor, low: tl.tensor, high: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(softplus(dt.to(tl.float32) + bias), low), high)


@triton.jit
def _decode(
    xbc: tl.tensor,
    zdt: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    d: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds `BLOCK_P` rows of one head's state, [P, N]."""
    pdl_trigger(PDL)
    head = tl.program_id(1)
    live, first, end, source, target = load_decode(indices, tl.program_id(2), DETERMINISTIC)
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    n = tl.arange(0, BLOCK_N)[None, :]
    state_at, inside = pool + (head * P + p) * N + n, (p < P) & (n < N)
    state = load_state(state_at, source, HEADS * P * N, inside & live)
    rate, bias, skip = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(d + head)
    pdl_wait(PDL)
    if live:
        for row in range(first, end):
            x_at = xbc + row * (HEADS * P + 2 * GROUPS * N)
            b_at = x_at + HEADS * P + head // (HEADS // GROUPS) * N + n
            z_at = zdt + row * (HEADS * P + HEADS)
            x = tl.load(x_at + head * P + p, mask=p < P, other=0.0).to(tl.float32)
            z = tl.load(z_at + head * P + p, mask=p < P, other=0.0).to(tl.float32)
            b = tl.load(b_at, mask=n < N, other=0.0).to(tl.float32)
            c = tl.load(b_at + GROUPS * N, mask=n < N, other=0.0).to(tl.float32)
            step = _time_step(tl.load(z_at + HEADS * P + head), bias, low, high)
            state = state * tl.exp(rate * step) + (step * x) * b
            y = tl.sum(state * c, 1)[:, None] + skip * x
            tl.store(out + (row * HEADS + head) * P + p, y * z * tl.sigmoid(z), mask=p < P)
        store_state(state_at, target, HEADS * P * N, state, inside)


@triton.jit
def _prefill(
    xbc: tl.tensor,
    zdt: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    d: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program carries `BLOCK_P` rows of one head's state, transposed, through one sequence.

    Within a chunk, outputs are attention from c to b, weighted by the decay between the tokens.
    """
    pdl_sync(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end, source, target = load_sequence(indices, sequence)
    if is_decoding(indices, sequence) | (start == end):
        return
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[None, :]
    n, t = tl.arange(0, BLOCK_N), tl.arange(0, CHUNK)
    state_at, inside = pool + (head * P + p) * N + n[:, None], (p < P) & (n[:, None] < N)
    state = load_state(state_at, source, HEADS * P * N, inside)
    rate, bias, skip = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(d + head)
    for first in range(start, end, CHUNK):
        row, real = first + t, first + t < end
        x_at = xbc + row[:, None] * (HEADS * P + 2 * GROUPS * N)
        b_at = x_at + HEADS * P + head // (HEADS // GROUPS) * N + n[None, :]
        z_at = zdt + row * (HEADS * P + HEADS)
        has_p, has_n = real[:, None] & (p < P), real[:, None] & (n[None, :] < N)
        x = tl.load(x_at + head * P + p, mask=has_p, other=0.0)
        z = tl.load(z_at[:, None] + head * P + p, mask=has_p, other=0.0).to(tl.float32)
        b = tl.load(b_at, mask=has_n, other=0.0)
        c = tl.load(b_at + GROUPS * N, mask=has_n, other=0.0)
        dt = tl.load(z_at + HEADS * P + head, mask=real, other=0.0)
        step = tl.where(real, _time_step(dt, bias, low, high), 0.0)

        # Running sums of the log decay, in two floats, so that their differences stay precise.
        decay = (rate * step).to(tl.float64)
        running, total = tl.cumsum(decay, 0), tl.sum(decay, 0)
        coarse = running.to(tl.float32)
        fine = (running - coarse.to(tl.float64)).to(tl.float32)
        between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        between = tl.exp(tl.where(t[:, None] >= t[None, :], between, -float("inf")))

        scores = dot_as(c, tl.trans(b), x) * between * step[None, :]
        y = dot_as(c, state, x) * tl.exp(coarse)[:, None] + dot_as(scores, x, x)
        y += skip * x.to(tl.float32)
        tl.store(out + (row[:, None] * HEADS + head) * P + p, y * z * tl.sigmoid(z), mask=has_p)
        added = x.to(tl.float32) * (step * tl.exp((total - running).to(tl.float32)))[:, None]
        state = state * tl.exp(total.to(tl.float32)) + dot_as(tl.trans(b), added, x)
    store_state(state_at, target, HEADS * P * N, state, inside)


@triton.jit
def _grouped_rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program normalises one group of one row."""
    pdl_trigger(PDL)
    k = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + k
    gain = tl.load(weight + tl.program_id(0) % GROUPS * SIZE + k, mask=k < SIZE).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(x + at, mask=k < SIZE, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(out + at, values * rstd * gain, mask=k < SIZE)


def selective_scan(
    xbc: Tensor,
    zdt: Tensor,
    pool: Tensor,
    batch: StateBatch,
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    limit: tuple[float, float],
) -> Tensor:
    _, heads, p, n = pool.shape
    out, sequences = xbc.new_empty(len(xbc), heads * p), len(batch.states_in)
    low, high = (min(float(bound), torch.finfo(torch.float32).max) for bound in limit)
    arguments = xbc.contiguous(), zdt.contiguous(), pool, out, a_log, dt_bias, d, low, high
    block_p, block_n = (max(triton.next_power_of_2(size), 16) for size in (p, n))
    groups = (xbc.shape[1] - heads * p) // (2 * n)
    sizes = {"HEADS": heads, "GROUPS": groups, "P": p, "N": n, "BLOCK_N": block_n}
    if batch.decodes or batch.deterministic:
        many = sequences >= 8 and not batch.deterministic  # few need small programs to fill the GPU
        rows, warps = min(block_p, (8192 if many else 2048) // block_n), 8 if many else 4
        grid = triton.cdiv(p, rows), heads, sequences
        options = {"BLOCK_P": rows, "num_warps": warps, "enable_fp_fusion": not batch.deterministic}
        options["DETERMINISTIC"] = batch.deterministic
        launch(_decode, grid, *arguments, batch.indices, **sizes, **options)
    if batch.prefills and not batch.deterministic:
        narrow = xbc.dtype == torch.bfloat16
        rows = min(block_p, 64, 8192 // block_n) if narrow else min(block_p, 32)
        launch(
            _prefill,
            (triton.cdiv(p, rows), heads, sequences),
            *(*arguments, batch.indices),
            **sizes,
            BLOCK_P=rows,
            CHUNK=32 if narrow else 16,
            num_warps=4 if narrow or block_n <= 64 else 8,
            num_stages=2 if narrow else 1,  # on Hopper, Triton 3.6 miscompiles bf16 tiles at 1
        )
    return out


def grouped_rms_norm(x: Tensor, weight: Tensor, size: int, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(size)
    launch(
        _grouped_rms_norm,
        (x.numel() // size,),
        *(x.contiguous(), weight, out, float(eps)),
        GROUPS=len(weight) // size,
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out
