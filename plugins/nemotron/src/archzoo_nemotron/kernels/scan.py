"""The selective scan: a decode step, and a chunked prefill."""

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
    pdl_sync,
    pdl_trigger,
    pdl_wait,
    softplus,
)
from archzoo_nemotron.kernels import slots

_HAS_GLUON = triton.__version__.startswith(("3.6.", "3.7."))
"""Gluon is experimental, so under another Triton `hopper` may not even import."""


@triton.jit
def _time_step(dt: tl.tensor, bias: tl.tensor, low: tl.tensor, high: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(softplus(dt.to(tl.float32) + bias), low), high)


@triton.jit
def _decode(
    xbc: tl.tensor,
    zdt: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    d: tl.tensor,
    indices: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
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
    old, new = pool + (source * HEADS + head) * WIDTH, pool + (target * HEADS + head) * WIDTH
    state, count, pending = slots.load(old, live & (source >= 0), p, n, P, N)
    rate, bias, skip = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(d + head)
    pdl_wait(PDL)
    if live:
        state, token = slots.replay(state, pending), pending[0]
        for row in range(first, end):
            x_at = xbc + row * (HEADS * P + 2 * GROUPS * N)
            b_at = x_at + HEADS * P + head // (HEADS // GROUPS) * N + n
            z_at = zdt + row * (HEADS * P + HEADS)
            x = tl.load(x_at + head * P + p, mask=p < P, other=0.0).to(tl.float32)
            z = tl.load(z_at + head * P + p, mask=p < P, other=0.0).to(tl.float32)
            b = tl.load(b_at, mask=n < N, other=0.0).to(tl.float32)
            c = tl.load(b_at + GROUPS * N, mask=n < N, other=0.0).to(tl.float32)
            step = _time_step(tl.load(z_at + HEADS * P + head), bias, low, high)
            token = step * x, b, tl.exp(rate * step)
            state = slots.replay(state, (token,))
            y = tl.sum(state * c, 1)[:, None] + skip * x
            tl.store(out + (row * HEADS + head) * P + p, y * z * tl.sigmoid(z), mask=p < P)
        if target >= 0:
            if (source == target) & (count < (0 if DETERMINISTIC else slots.PENDING)):
                slots.append(new, count, token, p, n, P, N)
            else:
                slots.store(new, state, source != target, p, n, P, N, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _decays(
    zdt: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    indices: tl.tuple,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    HEADS: tl.constexpr,
    P: tl.constexpr,
    BLOCK_H: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """What a prefill needs of each token's time step, for all chunks at once: [heads, 4, rows].

    The four are the log2 of the decay since the chunk began, the step, the token's weight in the
    state at the chunk's end, and what rounding took from the first.
    """
    pdl_sync(PDL)
    start, end, _, _ = load_sequence(indices, tl.program_id(2))
    if is_decoding(indices, tl.program_id(2)):
        return
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    rate = -tl.exp(tl.load(a_log + head, mask=head < HEADS, other=0.0))
    bias = tl.load(dt_bias + head, mask=head < HEADS, other=0.0)
    for first in range(start + tl.program_id(0) * CHUNK, end, tl.num_programs(0) * CHUNK):
        row = first + tl.arange(0, CHUNK)[None, :]
        real, at = (row < end) & (head < HEADS), out + head.to(tl.int64) * 4 * rows + row
        dt = tl.load(zdt + row * (HEADS * P + HEADS) + HEADS * P + head, mask=real, other=0.0)
        step = tl.where(real, _time_step(dt, bias, low, high), 0.0)
        # exp(-64) leaves nothing, and a lower logarithm would only cost the sums their precision.
        decay = tl.maximum(rate * step, -64.0).to(tl.float64) * 1.4426950408889634
        running, total = tl.cumsum(decay, 1), tl.sum(decay, 1)[:, None]
        coarse = running.to(tl.float32)
        tl.store(at, coarse, mask=real)
        tl.store(at + rows, step, mask=real)
        tl.store(at + 2 * rows, step * tl.exp2((total - running).to(tl.float32)), mask=real)
        tl.store(at + 3 * rows, running - coarse.to(tl.float64), mask=real)


@triton.jit(do_not_specialize=["rows"])
def _prefill(
    xbc: tl.tensor,
    zdt: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    d: tl.tensor,
    indices: tl.tuple,
    decays: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program carries `BLOCK_P` rows of one head's state, [P, N], through one sequence.

    Within a chunk, outputs are attention from c to b, weighted by the decay between the tokens.
    Tokens are columns, so that the state is a left operand, which stays in registers.
    """
    XBC: tl.constexpr = HEADS * P + 2 * GROUPS * N
    ZDT: tl.constexpr = HEADS * P + HEADS
    pdl_sync(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end, source, target = load_sequence(indices, sequence)
    if is_decoding(indices, sequence) | (start == end):
        return
    p = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    n, t = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, CHUNK)
    state, _, pending = slots.load(pool + (source * HEADS + head) * WIDTH, source >= 0, p, n, P, N)
    state, skip = slots.replay(state, pending), tl.load(d + head)
    decays += head.to(tl.int64) * 4 * rows + start
    length = (end - start).to(tl.int32)
    for first in range(0, length, CHUNK):
        row, real = start + first, t < length - first
        has_p, has_n = real[None, :] & (p < P), real[:, None] & (n < N)
        b_at = xbc + row * XBC + HEADS * P + head // (HEADS // GROUPS) * N + (t[:, None] * XBC + n)
        x = tl.load(xbc + row * XBC + head * P + (t[None, :] * XBC + p), mask=has_p, other=0.0)
        z = tl.load(zdt + row * ZDT + head * P + (t[None, :] * ZDT + p), mask=has_p, other=0.0)
        b = tl.load(b_at, mask=has_n, other=0.0)
        c = tl.trans(tl.load(b_at + GROUPS * N, mask=has_n, other=0.0))
        coarse = tl.load(decays + first + t, mask=real, other=0.0)
        step = tl.load(decays + rows + first + t, mask=real, other=0.0)
        weight = tl.load(decays + 2 * rows + first + t, mask=real, other=0.0)
        fine = tl.load(decays + 3 * rows + first + t, mask=real, other=0.0)
        total = tl.load(decays + tl.minimum(first + CHUNK, length) - 1)

        between = (coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None])
        between = tl.exp2(tl.where(t[None, :] >= t[:, None], between, -float("inf")))
        scores = dot_as(b, c, x) * between * step[:, None]
        y = dot_as(state, c, x) * tl.exp2(coarse)[None, :] + dot_as(x, scores, x)
        y = (y + skip * x.to(tl.float32)) * z.to(tl.float32) * tl.sigmoid(z.to(tl.float32))
        tl.store(out + (row * HEADS + head) * P + (t[None, :] * (HEADS * P) + p), y, mask=has_p)
        state = state * tl.exp2(total) + dot_as(x.to(tl.float32) * weight[None, :], b, x)
    if target >= 0:
        new = pool + (target * HEADS + head) * WIDTH
        slots.store(new, state, source != target, p, n, P, N, WIDTH)


def _on_hopper(x: Tensor) -> bool:
    return _HAS_GLUON and x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)


def selective_scan(
    xbc: Tensor,
    zdt: Tensor,
    pool: Tensor,
    batch: StateBatch,
    sizes: tuple[int, int],
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    limit: tuple[float, float],
) -> Tensor:
    """`sizes` are those of a head's state."""
    (_, heads, width), (p, n), rows = pool.shape, sizes, len(xbc)
    xbc, zdt, out = xbc.contiguous(), zdt.contiguous(), xbc.new_empty(rows, heads * p)
    tensors, sequences = (xbc, zdt, pool, out, d, batch.indices), len(batch.states_in)
    steps = a_log, dt_bias, *(min(float(bound), torch.finfo(torch.float32).max) for bound in limit)
    block_p, block_n = (max(triton.next_power_of_2(size), 16) for size in sizes)
    groups = (xbc.shape[1] - heads * p) // (2 * n)
    shape = {"HEADS": heads, "GROUPS": groups, "P": p, "N": n, "WIDTH": width}

    def grid(tile: int) -> tuple[int, int, int]:
        return triton.cdiv(p, tile), heads, sequences

    def decays(chunk: int) -> Tensor:
        found, tile = pool.new_empty(heads, 4, rows), 1024 // chunk
        splits = max(128 // sequences, 4) if xbc.is_cuda else 2  # the interpreter wants few
        programs, options = (splits, triton.cdiv(heads, tile), sequences), (heads, p, tile, chunk)
        launch(_decays, programs, zdt, found, rows, batch.indices, *steps, *options)
        return found

    if batch.decodes or batch.deterministic:
        held = 4096 if not xbc.is_cuda else 512 if batch.deterministic else 1024
        launch(
            _decode,
            grid(tile := min(block_p, held // block_n)),
            *tensors,
            *steps,
            **shape,
            BLOCK_P=tile,
            BLOCK_N=block_n,
            DETERMINISTIC=batch.deterministic,
            num_warps=1,  # more would trade the pending tokens through shared memory
            maxnreg=96,
            enable_fp_fusion=not batch.deterministic,
        )
    if not batch.prefills or batch.deterministic:
        return out
    if _on_hopper(xbc):
        from archzoo_nemotron.kernels import hopper

        if hopper.serves(xbc, zdt, p, n):
            side = hopper.TILE.value
            launch(hopper.hopper_scan, grid(side), *tensors, decays(side), rows, **shape)
            return out
    narrow = xbc.dtype == torch.bfloat16
    tile, chunk = (min(block_p, 64, 8192 // block_n), 32) if narrow else (min(block_p, 32), 16)
    launch(
        _prefill,
        grid(tile),
        *(*tensors, decays(chunk), rows),
        **shape,
        BLOCK_P=tile,
        BLOCK_N=block_n,
        CHUNK=chunk,
        num_warps=4 if narrow or block_n <= 64 else 8,
        num_stages=3 if narrow else 1,  # on Hopper, Triton 3.6 miscompiles bf16 tiles at 1
    )
    return out
