"""Mamba-1's scan in Triton. A program holds some channels' states, and walks a sequence's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch, launch
from archzoo.layers.triton import (
    load_sequence,
    load_state,
    pdl_trigger,
    pdl_wait,
    softplus,
    store_state,
)

BLOCK_CHANNELS = 32
PREFILL_ROWS = 8
"""Rows that are loaded together, so that the scan waits for memory once for all of them."""


def channel_scan(
    x: Tensor,
    z: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    d: Tensor,
    pool: Tensor,
    batch: StateBatch,
) -> Tensor:
    inputs = [tensor.contiguous() for tensor in (x, z, dt, b, c)]
    out, (_, channels, size) = torch.empty_like(inputs[0]), pool.shape
    heads = b.shape[1] // size
    grid = triton.cdiv(channels // heads, BLOCK_CHANNELS), heads, len(batch.states_in)
    constants = heads, channels, size, BLOCK_CHANNELS, triton.next_power_of_2(size)
    rows = PREFILL_ROWS if batch.prefills else 1
    launch(_scan, grid, *inputs, a_log, d, pool, out, batch.indices, *constants, rows)
    return out


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """For x up to 0. Near 1, the error of `exp` would add up over a slow channel's many tokens."""
    return tl.where(x > -0.06, x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))), tl.exp(x) - 1)


@triton.jit
def _scan(
    xs: tl.tensor,
    zs: tl.tensor,
    dts: tl.tensor,
    bs: tl.tensor,
    cs: tl.tensor,
    a_log: tl.tensor,
    d: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A head is a run of channels with a b and a c of its own."""
    pdl_trigger(PDL)
    first, end, source, target = load_sequence(indices, tl.program_id(2))
    within = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)[:, None]
    head, n = tl.program_id(1), tl.arange(0, BLOCK_N)[None, :]
    channel, real = head * (C // HEADS) + within, within < C // HEADS
    place, inside = channel * N + n, real & (n < N) & (first < end)
    state = load_state(pool + place, source, C * N, inside)
    rates, skip = -tl.exp(tl.load(a_log + place, inside, 0.0)), tl.load(d + channel, real, 0.0)
    pdl_wait(PDL)
    while first < end:
        loaded = ()
        for i in tl.static_range(ROWS):
            row = tl.minimum(first + i, end - 1)
            x = tl.load(xs + row * C + channel, real, 0.0).to(tl.float32)
            z = tl.load(zs + row * C + channel, real, 0.0).to(tl.float32)
            dt = tl.load(dts + row * C + channel, real, 0.0).to(tl.float32)
            b = tl.load(bs + (row * HEADS + head) * N + n, n < N, 0.0).to(tl.float32)
            c = tl.load(cs + (row * HEADS + head) * N + n, n < N, 0.0).to(tl.float32)
            loaded += ((x, z, dt, b, c),)
        for i in tl.static_range(ROWS):
            x, z, dt, b, c = loaded[i]
            step = tl.where(first + i < end, softplus(dt), 0.0)
            state += state * _expm1(rates * step) + (step * x) * b
            y = (tl.sum(state * c, 1, keep_dims=True) + skip * x) * z * tl.sigmoid(z)
            tl.store(out + (first + i) * C + channel, y, real & (first + i < end))
        first += ROWS
    store_state(pool + place, target, C * N, state, inside)
