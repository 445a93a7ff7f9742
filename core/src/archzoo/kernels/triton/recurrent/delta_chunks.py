"""The chunked gated delta rule, for prefill.

One launch solves every chunk's triangular system, which does not depend on the state. A second
carries the state from chunk to chunk with matmuls alone.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.recurrent import L2_EPS
from archzoo.kernels.specs import DeltaRule, cdiv
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait, softplus
from archzoo.kernels.triton.gpu import Gpu, next_power_of_2
from archzoo.kernels.triton.recurrent.conv import find_tile, tiles

_L2_EPS = tl.constexpr(L2_EPS)


class Tiling(NamedTuple):
    chunk: int
    values: int
    """Columns of a state that one program carries."""
    solve_warps: int
    warps: int
    stages: int


def tiling(gpu: Gpu, block_k: int, itemsize: int) -> Tiling:
    return Tiling(32, 32, 2, 4, 2 if block_k * itemsize <= 256 else 1)


@triton.jit
def qkv_pointers(
    qkv: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> Any:
    """Where a value head's query, key and value start."""
    qkv_row = qkv + row * (2 * KEY_HEADS * K_DIM + HEADS * V_DIM)
    q = qkv_row + head // (HEADS // KEY_HEADS) * K_DIM
    return q, q + KEY_HEADS * K_DIM, qkv_row + 2 * KEY_HEADS * K_DIM + head * V_DIM


@triton.jit
def inverse_l2_norm(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + _L2_EPS)


@triton.jit
def log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    return -tl.exp(a_log.to(tl.float32)) * softplus(a.to(tl.float32) + dt_bias.to(tl.float32))


@triton.jit(do_not_specialize=["sequences"])
def _delta_solve(
    qkv: tl.tensor,
    ba: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    decoding: tl.tensor,
    row_starts: tl.tensor,
    sequences: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute the two [CHUNK, CHUNK] matrices of each chunk and head, and its decay factors.

    In `solved`, the first takes the values to the state's updates, and the second takes those
    updates to the outputs. `_delta_carry` names the `factors`.
    """
    pdl_trigger(PDL)
    sequence, first = find_tile(row_starts, sequences, CHUNK)
    start, end = tl.load(row_starts + sequence) + first, tl.load(row_starts + sequence + 1)
    idle = (start >= end) | (sequence < tl.load(decoding))
    pdl_wait(PDL)
    if idle:
        return
    head, t, d = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    i, j = t[:, None], t[None, :]
    row, valid = (start + t).to(tl.int64), start + t < end
    q_at, k_at, _ = qkv_pointers(qkv, row[:, None], head, KEY_HEADS, HEADS, K_DIM, V_DIM)
    q = tl.load(q_at + d, mask=valid[:, None] & (d < K_DIM), other=0.0)
    k = tl.load(k_at + d, mask=valid[:, None] & (d < K_DIM), other=0.0)
    beta = tl.sigmoid(tl.load(ba + row * 2 * HEADS + head, mask=valid, other=0.0).to(tl.float32))
    a = tl.load(ba + (row * 2 + 1) * HEADS + head, mask=valid, other=0.0)
    decay = tl.where(valid, log_decay(a, tl.load(a_log + head), tl.load(dt_bias + head)), 0.0)

    # Lengths scale the products afterwards, so that 16-bit inputs enter them exactly.
    q_scale = inverse_l2_norm(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)) * K_DIM**-0.5
    k_scale = inverse_l2_norm(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1))
    spans = tl.where(i > j, decay[:, None], 0.0)
    between = tl.where(i >= j, tl.exp(tl.cumsum(spans, 0)), 0.0) * k_scale[None, :]
    reads = tl.dot(q, tl.trans(k), input_precision="tf32x3") * between * q_scale[:, None]
    system = tl.dot(k, tl.trans(k), input_precision="tf32x3") * between * (beta * k_scale)[:, None]

    # Forward substitution by blocks: each round doubles the diagonal blocks that are inverted.
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i // 2 == j // 2), -system, 0.0))
    size = 2
    while size < CHUNK:
        corner = tl.where((i > j) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), system, 0.0)
        corner = tl.dot(corner, inverse, input_precision="tf32x3")
        inverse -= tl.dot(inverse, corner, input_precision="tf32x3")
        size *= 2

    token = row * HEADS + head
    solved_at = solved + token[:, None] * (2 * CHUNK) + j
    tl.store(solved_at, inverse * beta[None, :], mask=valid[:, None])
    tl.store(solved_at + CHUNK, reads, mask=valid[:, None])
    kept = tl.exp(tl.cumsum(decay, 0))
    tl.store(factors + token * 4, kept * q_scale, mask=valid)
    tl.store(factors + token * 4 + 1, kept * k_scale, mask=valid)
    tl.store(factors + token * 4 + 2, tl.exp(tl.sum(spans, 0)) * k_scale, mask=valid)
    tl.store(factors + token * 4 + 3, tl.exp(tl.sum(decay)), mask=valid)


@triton.jit
def _delta_carry(
    qkv: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    decoding: tl.tensor,
    row_starts: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through one sequence."""
    pdl_trigger(PDL)
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    idle = (start >= end) | (sequence < tl.load(decoding))
    pdl_wait(PDL)
    if idle:
        return
    t, d = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    j = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_at = state + (head * K_DIM + d[:, None]) * V_DIM + j
    inside = (d[:, None] < K_DIM) & (j < V_DIM)
    SLOT: tl.constexpr = HEADS * K_DIM * V_DIM
    s = tl.load(state_at + source.to(tl.int64) * SLOT, mask=inside & (source >= 0), other=0.0)
    for first in range(start, end, CHUNK):
        row, valid = (first + t[:, None]).to(tl.int64), first + t[:, None] < end
        token = row * HEADS + head
        q_at, k_at, v_at = qkv_pointers(qkv, row, head, KEY_HEADS, HEADS, K_DIM, V_DIM)
        q = tl.load(q_at + d[None, :], mask=valid & (d[None, :] < K_DIM), other=0.0).to(tl.float32)
        k = tl.load(k_at + d[None, :], mask=valid & (d[None, :] < K_DIM), other=0.0).to(tl.float32)
        v = tl.load(v_at + j, mask=valid & (j < V_DIM), other=0.0).to(tl.float32)
        writes = tl.load(solved + token * (2 * CHUNK) + t[None, :], mask=valid, other=0.0)
        reads = tl.load(solved + token * (2 * CHUNK) + CHUNK + t[None, :], mask=valid, other=0.0)
        q_from_start = tl.load(factors + token * 4, mask=valid, other=0.0)
        k_from_start = tl.load(factors + token * 4 + 1, mask=valid, other=0.0)
        k_to_end = tl.load(factors + token * 4 + 2, mask=valid, other=0.0)
        start_to_end = tl.load(factors + (first * HEADS + head) * 4 + 3)

        v -= k_from_start * tl.dot(k, s, input_precision=PRECISION)
        written = tl.dot(writes, v, input_precision=PRECISION)
        y = q_from_start * tl.dot(q, s, input_precision=PRECISION)
        y = tl.dot(reads, written, y, input_precision=PRECISION)
        tl.store(out + token * V_DIM + j, y, mask=valid & (j < V_DIM))
        s = s * start_to_end + tl.dot(tl.trans(k), written * k_to_end, input_precision=PRECISION)
    tl.debug_barrier()
    tl.store(state_at + target.to(tl.int64) * SLOT, s, mask=inside & (target >= 0))


def prefill(
    gpu: Gpu, qkv: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch, out: Tensor
) -> None:
    """Write the heads' outputs, before their norm, for the prefill sequences."""
    heads, key, value = state.shape[1:]
    block_k, indices, sequences = max(next_power_of_2(key), 16), batch.device, batch.shape.sequences
    tile = tiling(gpu, block_k, qkv.itemsize)
    solved, factors = (state.new_empty(len(qkv), heads, size) for size in (2 * tile.chunk, 4))
    sizes = {"KEY_HEADS": spec.key_heads, "HEADS": heads, "K_DIM": key, "V_DIM": value}
    sizes |= {"BLOCK_K": block_k, "CHUNK": tile.chunk}
    gpu.launch(
        _delta_solve,
        (tiles(batch, tile.chunk), heads),
        *(qkv, ba, solved, factors, spec.a_log, spec.dt_bias),
        *(indices.decoding, indices.row_starts, sequences),
        num_warps=tile.solve_warps,
        **sizes,
    )
    gpu.launch(
        _delta_carry,
        (cdiv(value, tile.values), heads, sequences),
        *(qkv, solved, factors, state, out),
        *(indices.decoding, indices.row_starts, indices.states_in, indices.states_out),
        BLOCK_V=tile.values,
        # One tf32 product is already finer than bfloat16 inputs; three come close to fp32.
        PRECISION="tf32" if qkv.dtype == torch.bfloat16 else "tf32x3",
        num_warps=tile.warps,
        num_stages=tile.stages,
        **sizes,
    )
