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
from archzoo.layers.triton import (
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
from archzoo_kimi.kda import L2_EPS

_L2_EPS = tl.constexpr(L2_EPS)


class Weights(NamedTuple):
    """As `DeltaRule` has them."""

    a_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    gain: Tensor
    eps: float
    strength: float = 1.0
    gate: str = "sigmoid"


@triton.jit
def _log_decay(f: tl.tensor, rate: tl.tensor, bias: tl.tensor, LOWER_BOUND: tl.constexpr) -> Any:
    x = f.to(tl.float32) + bias
    return -rate * softplus(x) if LOWER_BOUND is None else LOWER_BOUND * tl.sigmoid(rate * x)


@triton.jit
def _qkv_at(
    qkv: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> Any:
    """Where a head's query, key and value begin."""
    qkv += row * (2 * KEY_HEADS * K + HEADS * V)
    q = qkv + head // (HEADS // KEY_HEADS) * K
    return q, q + KEY_HEADS * K, qkv + 2 * KEY_HEADS * K + head * V


@triton.jit
def _unit(x: tl.tensor) -> Any:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + _L2_EPS)


@triton.jit
def _gated_norm(
    y: tl.tensor,
    g: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    V: tl.constexpr,
    GATE: tl.constexpr,
) -> Any:
    """Of [heads, BLOCK_V], padded with zeros."""
    rstd, g = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / V + eps), g.to(tl.float32)
    return y * rstd * gains.to(tl.float32) * tl.sigmoid(g) * (g if GATE == "silu" else 1.0)


@triton.jit
def _decode(
    qkv: tl.tensor,
    f: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    LOWER_BOUND: tl.constexpr,
    STRENGTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DECAYS: tl.constexpr,
    g: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    GATE: tl.constexpr,
    out: tl.tensor,
    pool: tl.tensor,
    indices: tl.tuple,
    DETERMINISTIC: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds one head's state, [K, V]. A head has `DECAYS` decays: K, or one."""
    pdl_trigger(PDL)
    head = tl.program_id(0)
    live, start, end, source, target = load_decode(indices, tl.program_id(1), DETERMINISTIC)
    i, j = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_V)[None, :]
    state_at, inside = pool + (head * K + i) * V + j, (i < K) & (j < V)
    state = load_state(state_at, source, HEADS * K * V, inside & live)
    channel = head * DECAYS + (i if DECAYS > 1 else 0 * i)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + channel, i < K, 0.0)
    gains = tl.load(gain + j, j < V, 0.0)
    pdl_wait(PDL)
    if live:
        for row in range(start, end):
            q_at, k_at, v_at = _qkv_at(qkv, row, head, KEY_HEADS, HEADS, K, V)
            q = _unit(tl.load(q_at + i, i < K, 0.0)) * K**-0.5
            k = _unit(tl.load(k_at + i, i < K, 0.0))
            v, at = tl.load(v_at + j, j < V, 0.0).to(tl.float32), (row * HEADS + head) * V + j
            gate = tl.load(g + at, j < V, 0.0)
            beta = STRENGTH * tl.sigmoid(tl.load(b + row * HEADS + head).to(tl.float32))
            forget = tl.load(f + row * HEADS * DECAYS + channel, i < K, 0.0)
            state *= tl.exp(_log_decay(forget, rate, bias, LOWER_BOUND))
            state += k * (beta * (v - tl.sum(state * k, 0)[None, :]))
            y = _gated_norm(tl.sum(state * q, 0)[None, :], gate, gains, eps, V, GATE)
            tl.store(out + at, y, mask=j < V)
        store_state(state_at, target, HEADS * K * V, state, inside)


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
    K: tl.constexpr,
    DECAYS: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
) -> Any:
    """A chunk's q, k and log decay in the channels `d`. That is finite, as masks multiply it."""
    q, k, f, dt_bias = sources
    valid = real & (d < K)
    if DECAYS > 1:
        forget, bias = tl.load(f + d, valid, 0.0), tl.load(dt_bias + d, d < K, 0.0)
    else:
        forget, bias = tl.load(f, real, 0.0), tl.load(dt_bias)
    decay = _log_decay(forget, rate, bias, LOWER_BOUND)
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
    STRENGTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DECAYS: tl.constexpr,
    vectors: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    indices: tl.tuple,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All that does not depend on the state, for one chunk of one head. `_carry` names the results.

    Sequence s numbers its chunks from `row_starts[s] // CHUNK + s`, which leaves room for all.
    """
    pdl_sync(PDL)
    chunk, head, sequence = tl.program_id(0), tl.program_id(1), tl.full((), -1, tl.int32)
    for first in tl.range(0, sequences, 256, num_stages=1):
        s = first + tl.arange(0, 256)
        chunks = tl.load(indices.row_starts + s, s < sequences, 0) // CHUNK + s
        sequence += tl.sum(((s < sequences) & (chunks <= chunk)).to(tl.int32))
    start, end, _, _ = load_sequence(indices, sequence)
    start += (chunk - start // CHUNK - sequence) * CHUNK
    if (start >= end) | is_decoding(indices, sequence):
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    row, real = start + i, start + i < end
    q_at, k_at, v_at = _qkv_at(qkv, row, head, KEY_HEADS, HEADS, K, V)
    token, rate, apart = row * HEADS + head, tl.exp(tl.load(a_log + head)), i ^ j
    sources = q_at, k_at, f + token * DECAYS, dt_bias + head * DECAYS

    # Dividing by a running decay could overflow. So the pairs of tokens in neighbouring blocks of
    # `size` split their decay at the border, into two factors of at most one.
    reads, system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_squares, k_squares = tl.zeros((CHUNK, 1), tl.float32), tl.zeros((CHUNK, 1), tl.float32)
    for first in tl.range(0, K, BLOCK_K, num_stages=1):
        d = first + tl.arange(0, BLOCK_K)[None, :]
        q, k, decay = _channels(sources, d, real, rate, K, DECAYS, LOWER_BOUND)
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
    q_scale, k_scale = tl.rsqrt(q_squares + _L2_EPS) * K**-0.5, tl.rsqrt(k_squares + _L2_EPS)
    tl.store(scores + token * CHUNK + j, reads * q_scale * tl.trans(k_scale), mask=real)
    beta = STRENGTH * tl.sigmoid(tl.load(b + token, real, 0.0).to(tl.float32))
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

    at = vectors + token * (3 * K + V)
    for first in tl.range(0, K, BLOCK_K, num_stages=1):
        d = first + tl.arange(0, BLOCK_K)[None, :]
        q, k, decay = _channels(sources, d, real, rate, K, DECAYS, LOWER_BOUND)
        k, kept, valid = k * k_scale, _decay_over(j <= i, decay, PRECISION), real & (d < K)
        tl.store(at + d, q * q_scale * kept, mask=valid)
        tl.store(at + K + d, tl.dot(inverse, k * kept, input_precision=PRECISION), mask=valid)
        tl.store(at + 2 * K + d, k * _decay_over(j > i, decay, PRECISION), mask=valid)
        total = tl.exp(tl.sum(decay, 0, keep_dims=True))
        tl.store(totals + (chunk.to(tl.int64) * HEADS + head) * K + d, total, mask=d < K)
    for first in tl.range(0, V, BLOCK_K, num_stages=1):
        d = first + tl.arange(0, BLOCK_K)[None, :]
        v = tl.load(v_at + d, real & (d < V), 0.0).to(tl.float32)
        tl.store(at + 3 * K + d, tl.dot(inverse, v, input_precision=PRECISION), mask=real & (d < V))


@triton.jit
def _carry(
    vectors: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    raw: tl.tensor,
    pool: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_V` columns of one head's state through one sequence."""
    pdl_sync(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end, source, target = load_sequence(indices, sequence)
    if (start == end) | is_decoding(indices, sequence):
        return
    t, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_at, inside = pool + (head * K + d[:, None]) * V + j, (d[:, None] < K) & (j < V)
    state = load_state(state_at, source, HEADS * K * V, inside)
    dtype = vectors.dtype.element_ty
    for first in range(start, end, CHUNK):
        token, real = (first + t[:, None]) * HEADS + head, first + t[:, None] < end
        at, valid = vectors + token * (3 * K + V), real & (d[None, :] < K)
        q_from_start = tl.load(at + d[None, :], valid, 0.0)
        solved_k = tl.load(at + K + d[None, :], valid, 0.0)
        k_to_end = tl.load(at + 2 * K + d[None, :], valid, 0.0)
        solved_v = tl.load(at + 3 * K + j, real & (j < V), 0.0)
        reads = tl.load(scores + token * CHUNK + t[None, :], real, 0.0)
        chunk = first // CHUNK + sequence
        start_to_end = tl.load(totals + (chunk * HEADS + head) * K + d, d < K, 0.0)

        old = state.to(dtype)
        written = (solved_v - tl.dot(solved_k, old, input_precision=PRECISION)).to(dtype)
        y = tl.dot(q_from_start, old, input_precision=PRECISION)
        y = tl.dot(reads, written, y, input_precision=PRECISION)
        tl.store(raw + token * V + j, y, mask=real & (j < V))
        added = tl.dot(tl.trans(k_to_end), written, input_precision=PRECISION)
        state = state * start_to_end[:, None] + added
    store_state(state_at, target, HEADS * K * V, state, inside)


@triton.jit(do_not_specialize=["sequences"])
def _norm(
    raw: tl.tensor,
    g: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    GATE: tl.constexpr,
    out: tl.tensor,
    indices: tl.tuple,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gated RMSNorm of the prefill rows."""
    pdl_sync(PDL)
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_V)[None, :]
    if is_decoding(indices, row) | (row >= tl.load(indices.row_starts + sequences)):
        return
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    at, mask = (row * HEADS + head) * V + j, (head < HEADS) & (j < V)
    y, gate = tl.load(raw + at, mask, 0.0).to(tl.float32), tl.load(g + at, mask, 0.0)
    tl.store(out + at, _gated_norm(y, gate, tl.load(gain + j, j < V, 0.0), eps, V, GATE), mask=mask)


def delta_rule(
    qkv: Tensor, f: Tensor, g: Tensor, b: Tensor, pool: Tensor, batch: StateBatch, weights: Weights
) -> Tensor:
    _, heads, k, v = pool.shape
    out, rows, sequences = torch.empty_like(g), len(g), len(batch.states_in)
    bound = None if weights.lower_bound is None else float(weights.lower_bound)
    counts = (qkv.shape[1] - heads * v) // (2 * k), f.shape[1] // heads
    inputs = qkv, f, b, weights.a_log, weights.dt_bias, bound, float(weights.strength), *counts
    norm = g, weights.gain, float(weights.eps), weights.gate, out
    block_k, block_v = (max(triton.next_power_of_2(size), 16) for size in (k, v))
    sizes = {"HEADS": heads, "K": k, "V": v}
    if batch.decodes or batch.deterministic:
        launch(
            _decode,
            (heads, sequences),
            *(*inputs, *norm, pool, batch.indices, batch.deterministic),
            **sizes,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
            num_warps=min(max(block_k * block_v // 2048, 1), 16),
            enable_fp_fusion=not batch.deterministic,
        )
    if batch.prefills and not batch.deterministic:
        # TF32 is finer than bfloat16. float16 lacks a state's range, so it is treated as fp32 is.
        narrow = qkv.dtype == torch.bfloat16
        like, chunk = qkv if narrow else pool, 32 if narrow and block_k <= 128 else 16
        tiling = sizes | {"CHUNK": chunk, "PRECISION": "tf32" if narrow else "tf32x3"}
        vectors, scores, raw = (like.new_empty(rows, heads, n) for n in (3 * k + v, chunk, v))
        totals = pool.new_empty(rows // chunk + sequences, heads, k)
        solved = vectors, scores, totals
        launch(
            _solve,
            totals.shape[:2],
            *inputs,
            *solved,
            batch.indices,
            sequences,
            **tiling,
            BLOCK_K=32,
        )
        columns = min(block_v, 32 if narrow else 16)
        grid = triton.cdiv(v, columns), heads, sequences
        options = {"BLOCK_K": block_k, "BLOCK_V": columns, "num_stages": 3 if narrow else 1}
        launch(_carry, grid, *solved, raw, pool, batch.indices, **tiling, **options)
        block_h = min(triton.next_power_of_2(heads), 2048 // block_v)
        by_row = rows, triton.cdiv(heads, block_h)
        launch(_norm, by_row, raw, *norm, batch.indices, sequences, heads, v, block_v, block_h)
    return out
