"""A short causal convolution over a ragged batch, with each sequence's last inputs as its state."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import Convolution, cdiv
from archzoo.kernels.triton.common import activate, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, next_power_of_2

_TILE = 16
"""Rows in a tile. No state is longer, so only a sequence's first tile reads it."""
_SEQUENCES = tl.constexpr(MAX_SEQUENCES)


def tiles(batch: Batch, tile: int) -> int:
    """Enough programs for `find_tile`."""
    return batch.shape.rows // tile + batch.shape.sequences


@triton.jit
def find_tile(row_starts: tl.tensor, sequences: tl.tensor, TILE: tl.constexpr) -> Any:
    """This program's sequence, and its first row within that, which may lie past the end.

    The tiles of sequence s are numbered from `row_starts[s] // TILE + s`, which leaves room.
    """
    each = tl.arange(0, _SEQUENCES)
    firsts = tl.load(row_starts + each, mask=each < sequences, other=0) // TILE + each
    begun = (each < sequences) & (firsts <= tl.program_id(0))
    first = tl.max(tl.where(begun, firsts, 0))
    return tl.sum(begun.to(tl.int32)) - 1, (tl.program_id(0) - first) * TILE


@triton.jit
def _inputs(
    x: tl.tensor,
    past: tl.tensor,
    t: tl.tensor,
    valid: tl.tensor,
    resumes: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Rows `t` of a sequence. The negative ones are in its state, which ends at `past`."""
    at = tl.where(t >= 0, x + t.to(tl.int64) * STRIDE, past + t * CHANNELS)
    values = tl.load(at, mask=valid & ((t >= 0) | resumes), other=0.0)
    if GATED:
        more = tl.load(at + 2 * CHANNELS, mask=valid & (t >= 0), other=1.0)
        values = (values.to(tl.float32) * more.to(tl.float32)).to(more.dtype)
    return values.to(tl.float32)


@triton.jit(do_not_specialize=["sequences"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    sequences: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The program that reads a state also writes the new one, since both may be in one slot.

    A thread slides the taps over `RUN` consecutive rows, and so loads most of them only once.
    """
    pdl_trigger(PDL)
    if TILE == 1:
        sequence, first = tl.program_id(0), tl.full((), 0, tl.int32)
    else:
        sequence, first = find_tile(row_starts, sequences, TILE)
    start = tl.load(row_starts + sequence)
    count = tl.load(row_starts + sequence + 1) - start
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = c < CHANNELS
    weights = ()
    for j in tl.static_range(TAPS):
        weights += (tl.load(weight + c * TAPS + j, mask=live, other=0.0).to(tl.float32),)
    base = tl.zeros((1, BLOCK), tl.float32)
    if bias is not None:
        base += tl.load(bias + c, mask=live, other=0.0).to(tl.float32)
    pdl_wait(PDL)
    if first >= count:
        return

    rows = x + start.to(tl.int64) * STRIDE + c
    past = state + (source + 1).to(tl.int64) * ((TAPS - 1) * CHANNELS) + c
    t, resumes, seen = first + RUN * tl.arange(0, TILE // RUN)[:, None], source >= 0, ()
    for j in tl.static_range(1 - TAPS, RUN):
        valid = live & (t + j < count)
        seen += (_inputs(rows, past, t + j, valid, resumes, STRIDE, CHANNELS, GATED),)
    for r in tl.static_range(RUN):
        y, valid = base, live & (t + r < count)
        for j in tl.static_range(TAPS):
            y = y + weights[j] * seen[r + j]
        y = activate(y, FUNCTION)
        if GATED:
            y *= tl.load(rows + (t + r).to(tl.int64) * STRIDE + CHANNELS, mask=valid).to(tl.float32)
        tl.store(out + (start + t + r).to(tl.int64) * CHANNELS + c, y, mask=valid)
    if (first == 0) & (target >= 0):
        i = tl.arange(0, BLOCK_STATE)[:, None]
        keeps = live & (i < TAPS - 1)
        last = _inputs(rows, past, count - (TAPS - 1) + i, keeps, resumes, STRIDE, CHANNELS, GATED)
        tl.debug_barrier()
        tl.store(state + (target.to(tl.int64) * (TAPS - 1) + i) * CHANNELS + c, last, mask=keeps)


def convolve(gpu: Gpu, x: Tensor, spec: Convolution, state: Tensor, batch: Batch) -> Tensor:
    channels, _, taps = spec.weight.shape
    out, indices, shape = x.new_empty(len(x), channels), batch.device, batch.shape
    tile = _TILE if shape.prefills else 1
    block = min(next_power_of_2(channels), 1024) if gpu.interpreted else 256
    gpu.launch(
        _convolve,
        (tiles(batch, tile) if shape.prefills else shape.sequences, cdiv(channels, block)),
        *(x, spec.weight, spec.bias, state, out),
        *(indices.row_starts, indices.states_in, indices.states_out, shape.sequences),
        STRIDE=x.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        FUNCTION=spec.act and spec.act.function,
        GATED=spec.gated,
        TILE=tile,
        RUN=min(tile, 2 if gpu.interpreted else 8),
        BLOCK_STATE=next_power_of_2(taps - 1),
        BLOCK=block,
        num_warps=4,
    )
    return out
