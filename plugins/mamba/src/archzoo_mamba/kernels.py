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
    launch(_scan, grid, *inputs, a_log, d, pool, out, batch.indices, *constants)
    return out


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
    PDL: tl.constexpr,
) -> None:
    """A head is a run of channels with a b and a c of its own."""
    pdl_trigger(PDL)
    row, end, source, target = load_sequence(indices, tl.program_id(2))
    head, within = tl.program_id(1), tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    channel, real, n = head * (C // HEADS) + within, within < C // HEADS, tl.arange(0, BLOCK_N)
    place, inside = (
        channel[:, None] * N + n[None, :],
        real[:, None] & (n < N)[None, :] & (row < end),
    )
    state = load_state(pool + place, source, C * N, inside)
    rates, skip = -tl.exp(tl.load(a_log + place, inside, 0.0)), tl.load(d + channel, real, 0.0)
    pdl_wait(PDL)
    while row < end:
        x = tl.load(xs + row * C + channel, real, 0.0).to(tl.float32)
        z = tl.load(zs + row * C + channel, real, 0.0).to(tl.float32)
        step = softplus(tl.load(dts + row * C + channel, real, 0.0).to(tl.float32))
        b = tl.load(bs + (row * HEADS + head) * N + n, n < N, 0.0).to(tl.float32)
        c = tl.load(cs + (row * HEADS + head) * N + n, n < N, 0.0).to(tl.float32)
        state = state * tl.exp(rates * step[:, None]) + (step * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + skip * x
        tl.store(out + row * C + channel, y * z * tl.sigmoid(z), real)
        row += 1
    store_state(pool + place, target, C * N, state, inside)
