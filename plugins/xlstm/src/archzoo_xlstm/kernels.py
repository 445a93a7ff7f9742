"""The matrix LSTM's Triton kernels: a decode step or a chunked prefill, and then the norm.

Several programs share a head's memory, and each needs its normaliser. So none of them may overwrite
that: they leave the new one in `staged`, and the norm's launch moves it to its slot.
"""

from typing import Any, NamedTuple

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
    tanh,
)


class Weights(NamedTuple):
    """As `MatrixMemory` has them."""

    cap: float
    eps: float
    gain: Tensor
    bias: Tensor | None
    norm_eps: float


@triton.jit
def _log_gates(at: tl.tensor, real: tl.tensor, cap: tl.tensor, HEADS: tl.constexpr) -> Any:
    """The input and forget gates. A row that is not real neither writes nor forgets."""
    i = cap * tanh(tl.load(at, real, 0.0).to(tl.float32) / cap)
    f = cap * tanh(tl.load(at + HEADS, real, 0.0).to(tl.float32) / cap)
    return tl.where(real, i, -float("inf")), tl.where(real, -softplus(-f), 0.0)


@triton.jit
def _load_normaliser(
    pool: tl.tensor, source: tl.tensor, d: tl.tensor, HEADS: tl.constexpr, K: tl.constexpr
) -> Any:
    """n and m of this program's head."""
    at, SLOT = pool + tl.program_id(1) * (K + 1), HEADS * (K + 1)
    return load_state(at + d, source, SLOT, d < K), load_state(at + K, source, SLOT, True)


@triton.jit
def _stage(
    staged: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
) -> None:
    at, leads = staged + (tl.program_id(2) * HEADS + tl.program_id(1)) * (K + 1), tl.program_id(0)
    tl.store(at + d, n, mask=(leads == 0) & (d < K))
    tl.store(at + K, m, mask=leads == 0)


@triton.jit
def _decode(
    qkvo: tl.tensor,
    gates: tl.tensor,
    memories: tl.tensor,
    normalisers: tl.tensor,
    staged: tl.tensor,
    raw: tl.tensor,
    cap: tl.tensor,
    eps: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds `BLOCK_V` rows of one head's memory, [V, K]."""
    pdl_trigger(PDL)
    head = tl.program_id(1)
    live, start, end, source, target = load_decode(indices, tl.program_id(2), DETERMINISTIC)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    d = tl.arange(0, BLOCK_K)[None, :]
    memory_at, inside = memories + (head * V + j) * K + d, (j < V) & (d < K)
    memory = load_state(memory_at, source, HEADS * V * K, inside & live)
    n, m = _load_normaliser(normalisers, source, d, HEADS, K)
    pdl_wait(PDL)
    if live:
        for row in range(start, end):
            at = qkvo + row * (2 * HEADS * (K + V))
            q = tl.load(at + head * K + d, d < K, 0.0).to(tl.float32) * K**-0.5
            k = tl.load(at + (HEADS + head) * K + d, d < K, 0.0).to(tl.float32)
            v = tl.load(at + 2 * HEADS * K + head * V + j, j < V, 0.0).to(tl.float32)
            i, f = _log_gates(gates + row * 2 * HEADS + head, live, cap, HEADS)
            top = tl.maximum(f + m, i)
            kept, k, m = tl.exp(f + m - top), tl.exp(i - top) * k, top
            memory, n = kept * memory + v * k, kept * n + k
            divisor = tl.maximum(tl.abs(tl.sum(n * q)), tl.exp(-m)) + eps
            y = tl.sum(memory * q, 1)[:, None] / divisor
            tl.store(raw + (row * HEADS + head) * V + j, y, mask=j < V)
        _stage(staged, n, m, d, HEADS, K)
        store_state(memory_at, target, HEADS * V * K, memory, inside)


@triton.jit
def _prefill(
    qkvo: tl.tensor,
    gates: tl.tensor,
    memories: tl.tensor,
    normalisers: tl.tensor,
    staged: tl.tensor,
    raw: tl.tensor,
    cap: tl.tensor,
    eps: tl.tensor,
    indices: tl.tuple,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program carries `BLOCK_V` rows of one head's memory, transposed, through one sequence.

    Within a chunk, outputs are attention from q to k, weighted by the gates between the tokens.
    """
    pdl_sync(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end, source, target = load_sequence(indices, sequence)
    if (start == end) | is_decoding(indices, sequence):
        return
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    d, t = tl.arange(0, BLOCK_K), tl.arange(0, CHUNK)
    memory_at, inside = memories + (head * V + j) * K + d[:, None], (j < V) & (d[:, None] < K)
    memory = load_state(memory_at, source, HEADS * V * K, inside)
    n, m = _load_normaliser(normalisers, source, d, HEADS, K)
    for first in range(start, end, CHUNK):
        row, real = first + t, first + t < end
        at = qkvo + row[:, None] * (2 * HEADS * (K + V))
        has_k, has_v = real[:, None] & (d[None, :] < K), real[:, None] & (j < V)
        q = tl.load(at + head * K + d[None, :], has_k, 0.0)
        k = tl.load(at + (HEADS + head) * K + d[None, :], has_k, 0.0)
        v = tl.load(at + 2 * HEADS * K + head * V + j, has_v, 0.0)
        i, f = _log_gates(gates + row * 2 * HEADS + head, real, cap, HEADS)

        # Summed span by span, since a difference of running sums would lose the small ones.
        spans = tl.where(t[:, None] > t[None, :], f[:, None], 0.0)
        written = tl.where(
            t[:, None] >= t[None, :], tl.cumsum(spans, 0) + i[None, :], -float("inf")
        )
        kept = tl.cumsum(f, 0) + m
        tops = tl.maximum(kept, tl.max(written, 1))
        kept = tl.exp(kept - tops) * K**-0.5
        scores = dot_as(q, tl.trans(k), v) * tl.exp(written - tops[:, None]) * K**-0.5
        total = kept * tl.sum(q.to(tl.float32) * n[None, :], 1) + tl.sum(scores, 1)
        y = dot_as(q, memory, v) * kept[:, None] + dot_as(scores, v, v)
        y /= (tl.maximum(tl.abs(total), tl.exp(-tops)) + eps)[:, None]
        tl.store(raw + (row[:, None] * HEADS + head) * V + j, y, mask=has_v)

        to_end, old = tl.sum(spans, 0) + i, tl.sum(f) + m
        m = tl.maximum(old, tl.max(to_end))
        to_end, old = tl.exp(to_end - m)[:, None], tl.exp(old - m)
        memory = old * memory + dot_as(tl.trans(k), v.to(tl.float32) * to_end, v)
        n = old * n + tl.sum(k.to(tl.float32) * to_end, 0)
    _stage(staged, n, m, d, HEADS, K)
    store_state(memory_at, target, HEADS * V * K, memory, inside)


@triton.jit(do_not_specialize=["sequences"])
def _finish(
    raw: tl.tensor,
    qkvo: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    staged: tl.tensor,
    normalisers: tl.tensor,
    indices: tl.tuple,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For one head, program s moves sequence s's normaliser, and norms and gates row s."""
    pdl_sync(PDL)
    s, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if s < sequences:
        start, end, _, target = load_sequence(indices, s)
        d = tl.arange(0, 2 * BLOCK_K)
        at, moved = head * (K + 1) + d, (d <= K) & (start < end)
        values = tl.load(staged + s * HEADS * (K + 1) + at, moved)
        store_state(normalisers + at, target, HEADS * (K + 1), values, moved)
    if s < tl.load(indices.row_starts + sequences):
        j = tl.arange(0, BLOCK_V)
        column = head * V + j
        y = tl.load(raw + s * HEADS * V + column, j < V, 0.0)
        y = tl.where(j < V, y - tl.sum(y) / V, 0.0)
        y *= tl.rsqrt(tl.sum(y * y) / V + eps) * tl.load(gain + column, j < V).to(tl.float32)
        if bias is not None:
            y += tl.load(bias + column, j < V).to(tl.float32)
        o = tl.load(qkvo + s * (2 * HEADS * (K + V)) + HEADS * (2 * K + V) + column, j < V)
        tl.store(out + s * HEADS * V + column, y * tl.sigmoid(o.to(tl.float32)), mask=j < V)


def matrix_lstm(
    qkvo: Tensor,
    gates: Tensor,
    memories: Tensor,
    normalisers: Tensor,
    batch: StateBatch,
    weights: Weights,
) -> Tensor:
    (_, heads, v, k), rows, sequences = memories.shape, len(qkvo), len(batch.states_in)
    out, raw = (like.new_empty(rows, heads * v) for like in (qkvo, memories))
    staged, exact = normalisers.new_empty(sequences, heads, k + 1), batch.deterministic
    block_k, block_v = (max(triton.next_power_of_2(size), 16) for size in (k, v))
    constants = float(weights.cap), float(weights.eps)
    inputs = qkvo, gates, memories, normalisers, staged, raw, *constants, batch.indices
    sizes = heads, k, v, block_k
    if batch.decodes or exact:
        block = min(block_v, 4096 // block_k)
        grid = triton.cdiv(v, block), heads, sequences
        launch(_decode, grid, *inputs, *sizes, block, exact, enable_fp_fusion=not exact)
    if batch.prefills and not exact:
        block, narrow = min(block_v, 32), qkvo.dtype == torch.bfloat16
        grid = triton.cdiv(v, block), heads, sequences
        options = {"num_warps": 4 if block_k <= 64 else 8, "num_stages": 2 if narrow else 1}
        launch(_prefill, grid, *inputs, *sizes, block, CHUNK=32 if narrow else 16, **options)
    norm = weights.gain, weights.bias, float(weights.norm_eps), out
    moved = staged, normalisers, batch.indices, sequences
    launch(_finish, (max(rows, sequences), heads), raw, qkvo, *norm, *moved, *sizes, block_v)
    return out
