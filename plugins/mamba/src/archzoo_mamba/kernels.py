"""Mamba-1's scan in Triton. A program holds some channels' states, and walks a sequence's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch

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
    out, (channels, size) = torch.empty_like(inputs[0]), a_log.shape
    indices = batch.row_starts, batch.states_in, batch.states_out
    grid = triton.cdiv(channels, BLOCK_CHANNELS), len(batch.states_in)
    constants = channels, size, BLOCK_CHANNELS, triton.next_power_of_2(size)
    _scan[grid](*inputs, a_log, d, pool, out, *indices, *constants)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps small steps precise."""
    e = tl.exp(-tl.abs(x))
    log1p = tl.where(e < 0.03, e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25))), tl.log(1 + e))
    return tl.maximum(x, 0.0) + log1p


@triton.jit  # type: ignore[untyped-decorator]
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
    row_starts: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    sequence = tl.program_id(1)
    row, end = tl.load(row_starts + sequence).to(tl.int64), tl.load(row_starts + sequence + 1)
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    channel, n = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_N)
    place = channel[:, None] * N + n[None, :]
    inside = (channel < C)[:, None] & (n < N)[None, :] & (row < end)
    state = tl.load(pool + source.to(tl.int64) * C * N + place, inside & (source >= 0), 0.0)
    rates = -tl.exp(tl.load(a_log + place, inside, 0.0))
    skip = tl.load(d + channel, channel < C, 0.0)
    while row < end:
        x = tl.load(xs + row * C + channel, channel < C, 0.0).to(tl.float32)
        z = tl.load(zs + row * C + channel, channel < C, 0.0).to(tl.float32)
        step = _softplus(tl.load(dts + row * C + channel, channel < C, 0.0).to(tl.float32))
        b = tl.load(bs + row * N + n, n < N, 0.0).to(tl.float32)
        c = tl.load(cs + row * N + n, n < N, 0.0).to(tl.float32)
        state = state * tl.exp(rates * step[:, None]) + (step * x)[:, None] * b[None, :]
        y = tl.sum(state * c[None, :], 1) + skip * x
        tl.store(out + row * C + channel, y * z * tl.sigmoid(z), channel < C)
        row += 1
    tl.debug_barrier()  # the target may be the source
    tl.store(pool + target.to(tl.int64) * C * N + place, state, inside & (target >= 0))
