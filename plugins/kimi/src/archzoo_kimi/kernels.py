"""KDA's Triton kernels: a decode step in one launch, and a chunked prefill in three.

With programmatic dependent launch (PDL), each loads only weights, indices and earlier steps' states
before it waits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch, launch
from archzoo_kimi.kda import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


class Weights(NamedTuple):
    """As `ChannelDeltaRule` has them."""

    a_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    gain: Tensor
    eps: float


@triton.jit
def _log_decay(f: tl.tensor, rate: tl.tensor, bias: tl.tensor, LOWER_BOUND: tl.constexpr) -> Any:
    """The series keeps softplus precise for long memories."""
    x = f.to(tl.float32) + bias
    if LOWER_BOUND is None:
        e = tl.exp(-tl.abs(x))
        log1p = tl.where(e < 0.03, e * (1 - e * (0.5 - e * (1 / 3 - e * 0.25))), tl.log(1 + e))
        decay = -rate * (tl.maximum(x, 0.0) + log1p)
    else:
        decay = LOWER_BOUND * tl.sigmoid(rate * x)
    return decay


@triton.jit
def _unit(x: tl.tensor) -> Any:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + _L2_EPS)


@triton.jit
def _gated_norm(
    y: tl.tensor, g: tl.tensor, gains: tl.tensor, eps: tl.tensor, D: tl.constexpr
) -> Any:
    """Of [heads, BLOCK_D], padded with zeros."""
    rstd = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / D + eps)
    return y * rstd * gains.to(tl.float32) * tl.sigmoid(g.to(tl.float32))


@triton.jit
def _decode(
    qkv: tl.tensor,
    f: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    LOWER_BOUND: tl.constexpr,
    g: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    decoding: tl.tensor,
    row_starts: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds one head's state, [key, value].

    With `row_starts` it takes a prefill too, row by row, so that chunks cannot change a bit.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    head, sequence = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first, end, live = sequence, sequence + 1, sequence < tl.load(decoding)
    if row_starts is not None:
        first = tl.load(row_starts + sequence).to(tl.int64)
        end = tl.load(row_starts + sequence + 1).to(tl.int64)
        live = first < end
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    i, j = tl.arange(0, BLOCK_D)[:, None], tl.arange(0, BLOCK_D)[None, :]
    state_at, inside = pool + (head * D + i) * D + j, (i < D) & (j < D)
    SLOT: tl.constexpr = HEADS * D * D
    resumes = inside & live & (source >= 0)
    state = tl.load(state_at + source.to(tl.int64) * SLOT, mask=resumes, other=0.0)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head * D + i, i < D, 0.0)
    gains = tl.load(gain + j, j < D, 0.0)
    if PDL:
        tl.extra.cuda.gdc_wait()
    if live:
        for row in range(first, end):
            q_at, at = qkv + (row * 3 * HEADS + head) * D, (row * HEADS + head) * D
            q = _unit(tl.load(q_at + i, i < D, 0.0)) * D**-0.5
            k = _unit(tl.load(q_at + HEADS * D + i, i < D, 0.0))
            v = tl.load(q_at + 2 * HEADS * D + j, j < D, 0.0).to(tl.float32)
            gate = tl.load(g + at + j, j < D, 0.0)
            beta = tl.sigmoid(tl.load(b + row * HEADS + head).to(tl.float32))
            state *= tl.exp(_log_decay(tl.load(f + at + i, i < D, 0.0), rate, bias, LOWER_BOUND))
            state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
            y = _gated_norm(tl.sum(state * q, 0)[None, :], gate, gains, eps, D)
            tl.store(out + at + j, y, mask=j < D)
        tl.debug_barrier()  # the target may be the source
        tl.store(state_at + target.to(tl.int64) * SLOT, state, mask=inside & (target >= 0))


@triton.jit
def _decay_over(spans: tl.tensor, decay: tl.tensor, PRECISION: tl.constexpr) -> Any:
    """For each row of a mask [tokens, tokens], what those tokens leave of each channel."""
    return tl.exp(tl.dot(tl.where(spans, 1.0, 0.0), decay, input_precision=PRECISION))


@triton.jit
def _channels(
    sources: tl.tuple,
    d: tl.tensor,
    real: tl.tensor,
    rate: tl.tensor,
    D: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
) -> Any:
    """A chunk's q, k and log decay in the channels `d`. That is finite, as masks multiply it."""
    q, k, f, dt_bias = sources
    valid, bias = real & (d < D), tl.load(dt_bias + d, d < D, 0.0)
    decay = _log_decay(tl.load(f + d, valid, 0.0), rate, bias, LOWER_BOUND)
    q, k = tl.load(q + d, valid, 0.0).to(tl.float32), tl.load(k + d, valid, 0.0).to(tl.float32)
    return q, k, tl.where(valid, tl.maximum(decay, -200.0), 0.0)


@triton.jit(do_not_specialize=["sequences"])
def _solve(
    qkv: tl.tensor,
    f: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    LOWER_BOUND: tl.constexpr,
    vectors: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    row_starts: tl.tensor,
    decoding: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All that does not depend on the state, for one chunk of one head. `_carry` names the results.

    Sequence s numbers its chunks from `row_starts[s] // CHUNK + s`, which leaves room for all.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    chunk, head, sequence = tl.program_id(0), tl.program_id(1), tl.full((), -1, tl.int32)
    for first in tl.range(0, sequences, 256, num_stages=1):
        s = first + tl.arange(0, 256)
        begun = (s < sequences) & (tl.load(row_starts + s, s < sequences, 0) // CHUNK + s <= chunk)
        sequence += tl.sum(begun.to(tl.int32))
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    start += (chunk - start // CHUNK - sequence) * CHUNK
    if (start >= end) | (sequence < tl.load(decoding)):
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    row, real = (start + i).to(tl.int64), start + i < end
    q_at, token = qkv + (row * 3 * HEADS + head) * D, row * HEADS + head
    rate, apart = tl.exp(tl.load(a_log + head)), i ^ j
    sources = q_at, q_at + HEADS * D, f + token * D, dt_bias + head * D

    # Dividing by a running decay could overflow. So the pairs of tokens in neighbouring blocks of
    # `size` split their decay at the border, into two factors of at most one.
    reads, system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((CHUNK, 1), tl.float32), tl.zeros((CHUNK, 1), tl.float32)
    for first in tl.range(0, D, BLOCK_K, num_stages=1):
        d = first + tl.arange(0, BLOCK_K)[None, :]
        q, k, decay = _channels(sources, d, real, rate, D, LOWER_BOUND)
        q_squares += tl.sum(q * q, 1, keep_dims=True)
        k_squares += tl.sum(k * k, 1, keep_dims=True)
        reads += tl.where(i == j, tl.sum(q * k, 1, keep_dims=True), 0.0)
        size = 1
        while size < CHUNK:
            to_border = (apart < size) & (((i & size) != 0) == (j <= i))
            factors = _decay_over(to_border, decay, PRECISION)
            keys, across = k * factors, (i > j) & (apart >= size) & (apart < 2 * size)
            with_q = tl.dot(q * factors, tl.trans(keys), input_precision=PRECISION)
            with_k = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
            reads += tl.where(across, with_q, 0.0)
            system += tl.where(across, with_k, 0.0)
            size *= 2
    q_scale, k_scale = tl.rsqrt(q_squares + _L2_EPS) * D**-0.5, tl.rsqrt(k_squares + _L2_EPS)
    tl.store(scores + token * CHUNK + j, reads * q_scale * tl.trans(k_scale), mask=real)
    beta = tl.sigmoid(tl.load(b + token, real, 0.0).to(tl.float32))
    system *= beta * k_scale * tl.trans(k_scale)

    # Forward substitution by blocks: each round doubles the diagonal blocks that are inverted.
    inverse = tl.where(i == j, 1.0, tl.where(apart == 1, -system, 0.0))
    size = 2
    while size < CHUNK:
        corner = tl.where((apart >= size) & (apart < 2 * size), system, 0.0)
        corner = tl.dot(corner, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, corner, input_precision=PRECISION)
        size *= 2
    inverse *= tl.trans(beta)

    for first in tl.range(0, D, BLOCK_K, num_stages=1):
        d = first + tl.arange(0, BLOCK_K)[None, :]
        q, k, decay = _channels(sources, d, real, rate, D, LOWER_BOUND)
        at, valid = vectors + token * (4 * D) + d, real & (d < D)
        v = tl.load(q_at + 2 * HEADS * D + d, valid, 0.0).to(tl.float32)
        k, kept = k * k_scale, _decay_over(j <= i, decay, PRECISION)
        tl.store(at, q * q_scale * kept, mask=valid)
        tl.store(at + D, tl.dot(inverse, k * kept, input_precision=PRECISION), mask=valid)
        tl.store(at + 2 * D, k * _decay_over(j > i, decay, PRECISION), mask=valid)
        tl.store(at + 3 * D, tl.dot(inverse, v, input_precision=PRECISION), mask=valid)
        total = tl.exp(tl.sum(decay, 0, keep_dims=True))
        tl.store(totals + (chunk.to(tl.int64) * HEADS + head) * D + d, total, mask=d < D)


@triton.jit
def _carry(
    vectors: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    row_starts: tl.tensor,
    raw: tl.tensor,
    pool: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    decoding: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_V` columns of one head's state through one sequence."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if (start == end) | (sequence < tl.load(decoding)):
        return
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    t, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_D)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_at, inside = pool + (head * D + d[:, None]) * D + j, (d[:, None] < D) & (j < D)
    SLOT: tl.constexpr = HEADS * D * D
    state = tl.load(state_at + source.to(tl.int64) * SLOT, mask=inside & (source >= 0), other=0.0)
    dtype = vectors.dtype.element_ty
    for first in range(start, end, CHUNK):
        token, real = (first + t[:, None]).to(tl.int64) * HEADS + head, first + t[:, None] < end
        at, valid = vectors + token * (4 * D), real & (d[None, :] < D)
        q_from_start = tl.load(at + d[None, :], valid, 0.0)
        solved_k = tl.load(at + D + d[None, :], valid, 0.0)
        k_to_end = tl.load(at + 2 * D + d[None, :], valid, 0.0)
        solved_v = tl.load(at + 3 * D + j, real & (j < D), 0.0)
        reads = tl.load(scores + token * CHUNK + t[None, :], real, 0.0)
        chunk = (first // CHUNK + sequence).to(tl.int64)
        start_to_end = tl.load(totals + (chunk * HEADS + head) * D + d, d < D, 0.0)

        old = state.to(dtype)
        written = (solved_v - tl.dot(solved_k, old, input_precision=PRECISION)).to(dtype)
        y = tl.dot(q_from_start, old, input_precision=PRECISION)
        y = tl.dot(reads, written, y, input_precision=PRECISION)
        tl.store(raw + token * D + j, y, mask=real & (j < D))
        added = tl.dot(tl.trans(k_to_end), written, input_precision=PRECISION)
        state = state * start_to_end[:, None] + added
    tl.debug_barrier()  # the target may be the source
    tl.store(state_at + target.to(tl.int64) * SLOT, state, mask=inside & (target >= 0))


@triton.jit(do_not_specialize=["sequences"])
def _norm(
    raw: tl.tensor,
    g: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    decoding: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gated RMSNorm of the prefill rows."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    if (row < tl.load(decoding)) | (row >= tl.load(row_starts + sequences)):
        return
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    at, mask = (row * HEADS + head) * D + j, (head < HEADS) & (j < D)
    y, gate = tl.load(raw + at, mask, 0.0).to(tl.float32), tl.load(g + at, mask, 0.0)
    tl.store(out + at, _gated_norm(y, gate, tl.load(gain + j, j < D, 0.0), eps, D), mask=mask)


def delta_rule(
    qkv: Tensor, f: Tensor, g: Tensor, b: Tensor, pool: Tensor, batch: StateBatch, weights: Weights
) -> Tensor:
    _, heads, size, _ = pool.shape
    out, rows, sequences = torch.empty_like(g), len(g), len(batch.states_in)
    bound = None if weights.lower_bound is None else float(weights.lower_bound)
    inputs = qkv, f, b, weights.a_log, weights.dt_bias, bound
    norm = g, weights.gain, float(weights.eps), out
    states = pool, batch.states_in, batch.states_out, batch.decoding
    block_d = max(triton.next_power_of_2(size), 16)
    sizes = {"HEADS": heads, "D": size}
    if batch.decodes or batch.deterministic:
        arguments = *inputs, *norm, *states, batch.row_starts if batch.deterministic else None
        options = {"BLOCK_D": block_d, "num_warps": min(max(block_d**2 // 2048, 1), 16)}
        options["enable_fp_fusion"] = not batch.deterministic
        launch(_decode, (heads, sequences), *arguments, **sizes, **options)
    if batch.prefills and not batch.deterministic:
        # TF32 is finer than bfloat16. float16 lacks a state's range, so it is treated as fp32 is.
        narrow = qkv.dtype == torch.bfloat16
        like, chunk = qkv if narrow else pool, 32 if narrow and block_d <= 128 else 16
        tiling = sizes | {"CHUNK": chunk, "PRECISION": "tf32" if narrow else "tf32x3"}
        vectors, scores, raw = (like.new_empty(rows, heads, n) for n in (4 * size, chunk, size))
        totals = pool.new_empty(rows // chunk + sequences, heads, size)
        solved, ragged = (vectors, scores, totals), (batch.row_starts, batch.decoding, sequences)
        launch(_solve, totals.shape[:2], *inputs, *solved, *ragged, **tiling, BLOCK_K=32)
        block_v = min(block_d, 32 if narrow else 16)
        grid, stages = (triton.cdiv(size, block_v), heads, sequences), 3 if narrow else 1
        carried = *solved, batch.row_starts, raw, *states
        blocks = {"BLOCK_D": block_d, "BLOCK_V": block_v}
        launch(_carry, grid, *carried, **tiling, **blocks, num_stages=stages)
        block_h = min(triton.next_power_of_2(heads), 2048 // block_d)
        by_row = rows, triton.cdiv(heads, block_h)
        launch(_norm, by_row, raw, *norm, *ragged, **sizes, BLOCK_D=block_d, BLOCK_H=block_h)
    return out
