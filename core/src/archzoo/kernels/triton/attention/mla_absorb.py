"""MLA's per-head matmuls: absorb W_UK into the queries before attention, and apply W_UV after.

Both read `kv_b`'s weight in place, quantised or not, so a weight update leaves no stale copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.mla import cache_scale
from archzoo.kernels.specs import Latent, LayerCache, Packed, cdiv
from archzoo.kernels.triton.attention.online_softmax import to_cache
from archzoo.kernels.triton.attention.qk_prep import norm_and_rope
from archzoo.kernels.triton.common import dot, pdl_trigger, pdl_wait, prefetch
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.dequant import dequantise_tile, load_codes, weight_arguments
from archzoo.kernels.triton.matmul.gemm import matmul_tile


@triton.jit
def _rope(
    source: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    ROPE_DIM: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, BLOCK], from a column of pointers and the column of their rows."""
    PREP: tl.constexpr = ("", False, None, 0 if rotation is None else ROPE_DIM // 2, INTERLEAVED)
    head = tl.zeros((row.shape[0],), tl.int32)
    return norm_and_rope(
        source, head, rotation, row, None, None, 0.0, 0.0, 1, ROPE_DIM, BLOCK_ROPE, PREP
    )


@triton.jit(do_not_specialize=["count"])
def _mla_absorb(
    q: tl.tensor,
    kv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_scale: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor,
    query_scale: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    LORA_RANK: tl.constexpr,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    KV_RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a tile of tokens, one head and `BLOCK_K` of the latent's columns.

    Each tile has one further program for each token, which writes that token to the KV cache.
    """
    K_TILES: tl.constexpr = triton.cdiv(KV_RANK, BLOCK_K)
    WIDTH: tl.constexpr = KV_RANK + ROPE_DIM
    pdl_trigger(PDL)
    job, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * BLOCK_M
    t = tl.arange(0, BLOCK_ROPE)[None, :]
    dtype = q.dtype.element_ty
    if job >= HEADS * K_TILES:
        cache_row = first + job - HEADS * K_TILES
        slot = tl.load(slots + cache_row, mask=cache_row < count, other=-1).to(tl.int64)
        if slot >= 0:
            pdl_wait(PDL)
            one, r = tl.zeros((1,), tl.int32), tl.arange(0, BLOCK_RANK)[None, :]
            NORM: tl.constexpr = ("shared", False, None, 0, False)
            kv += cache_row * KV_STRIDE
            latent = norm_and_rope(
                kv, one, None, 0, gain, None, eps, 0.0, 1, KV_RANK, BLOCK_RANK, NORM
            )
            key = _rope(
                kv + KV_RANK, rotation, cache_row + one[:, None], ROPE_DIM, BLOCK_ROPE, INTERLEAVED
            )
            keys += slot * WIDTH
            tl.store(keys + r, to_cache(latent, keys, key_scale, dtype), mask=r < KV_RANK)
            tl.store(keys + KV_RANK + t, to_cache(key, keys, key_scale, dtype), mask=t < ROPE_DIM)
        return

    head, start, d = job // K_TILES, job % K_TILES * BLOCK_K, tl.arange(0, BLOCK_NOPE)
    row = head * (NOPE_DIM + V_DIM) + tl.minimum(d, NOPE_DIM - 1)
    w = load_codes(weight, row, start, KV_RANK, BLOCK_K, KV_RANK % BLOCK_K == 0)
    if scales is not None:
        at = row[:, None] * (KV_RANK // GROUP) + start // GROUP
        if min(BLOCK_K, KV_RANK) > GROUP:
            at += tl.minimum(tl.arange(0, BLOCK_K), KV_RANK - 1 - start)[None, :] // GROUP
        w = dequantise_tile(w, weight, scales, zeros, row, at).to(dtype)
    pdl_wait(PDL)

    token, k = first + tl.arange(0, BLOCK_M)[:, None], start + tl.arange(0, BLOCK_K)[None, :]
    live, read = token < count, tl.minimum(token, count - 1)
    source = q + read * Q_STRIDE + head * (NOPE_DIM + ROPE_DIM)
    x = tl.load(source + d[None, :], mask=live & (d[None, :] < NOPE_DIM), other=0.0)
    y = dot(x, w, tl.zeros((BLOCK_M, BLOCK_K), tl.float32))
    if lora_a is not None:
        # Not (x @ lora_b) @ lora_a, which Triton 3.6 miscompiles for Hopper at 64 tokens.
        delta = tl.zeros((BLOCK_NOPE, BLOCK_K), tl.float32)
        for step in tl.range(0, LORA_RANK, 16, num_stages=1):
            j = step + tl.arange(0, 16)
            b = tl.load(lora_b + row[:, None] * LORA_RANK + j[None, :])
            a = tl.load(lora_a + j[:, None] * KV_RANK + k, mask=k < KV_RANK, other=0.0)
            delta = dot(b, a, delta)
        y = dot(x, delta.to(dtype), y)
    target = queries + (token * HEADS + head) * WIDTH
    factor = 1.0 if query_scale is None else tl.load(query_scale + read)
    tl.store(target + k, y * factor, mask=live & (k < KV_RANK))
    if start == 0:
        q_rope = _rope(source + NOPE_DIM, rotation, read, ROPE_DIM, BLOCK_ROPE, INTERLEAVED)
        tl.store(target + KV_RANK + t, q_rope * factor, mask=live & (t < ROPE_DIM))


@triton.jit(do_not_specialize=["count"])
def _mla_expand(
    attended: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    gate: tl.tensor,
    GATE_DIM: tl.constexpr,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    LORA_RANK: tl.constexpr,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    KV_RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a tile of tokens, and `BLOCK_N` of one head's outputs."""
    N_TILES: tl.constexpr = triton.cdiv(V_DIM, BLOCK_N)
    LENGTH: tl.constexpr = triton.cdiv(KV_RANK, BLOCK_K) * BLOCK_K
    STORED: tl.constexpr = KV_RANK // 2 if weight.dtype.element_ty == tl.uint8 else KV_RANK
    pdl_trigger(PDL)
    head, start = tl.program_id(0) // N_TILES, tl.program_id(0) % N_TILES * BLOCK_N
    tile = tl.program_id(1)
    base, n = head * (NOPE_DIM + V_DIM) + NOPE_DIM, start + tl.arange(0, BLOCK_N)
    runs = tl.where(tile == 0, tl.minimum(BLOCK_N, V_DIM - start), 0)
    prefetch(weight + (base + start) * STORED, STORED, runs, STORED, 4, PDL)
    pdl_wait(PDL)

    token = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = base + tl.minimum(n, V_DIM - 1)
    x, live = attended + (token * HEADS + head) * WIDTH, token < count
    y = matmul_tile(x, None, live, row, 0, weight, scales, zeros, GROUP, KV_RANK, LENGTH, BLOCK_K)
    if lora_a is not None:
        for step in tl.range(0, LORA_RANK, 16, num_stages=1):
            j = step + tl.arange(0, 16)
            low = matmul_tile(
                x, None, live, j, 0, lora_a, None, None, KV_RANK, KV_RANK, LENGTH, BLOCK_K
            )
            b = tl.load(lora_b + row[None, :] * LORA_RANK + j[:, None])
            y = dot(low.to(b.dtype), b, y)
    out_row, valid = token[:, None] * HEADS + head, live[:, None] & (n[None, :] < V_DIM)
    if gate is not None:
        y *= tl.load(gate + out_row * GATE_DIM + n[None, :] % GATE_DIM, valid).to(tl.float32)
    tl.store(out + out_row * V_DIM + n[None, :], y, mask=valid)


def absorb_and_store(
    gpu: Gpu, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
) -> Tensor:
    """Queries [rows, heads, rank + rope_dim]. `q` and `kv` may be column slices."""
    queries = q.new_empty(len(q), spec.heads, spec.rank + spec.rope_dim)
    tokens, block_k = _tiling(gpu, q, spec)
    gpu.launch(
        _mla_absorb,
        (spec.heads * cdiv(spec.rank, block_k) + tokens, cdiv(len(q), tokens)),
        *(q, kv, queries, cache.keys, cache_scale(cache), batch.device.slots, spec.rotation),
        *(spec.query_scale, spec.norm.weight, float(spec.norm.eps), len(q), *_weights(spec)),
        Q_STRIDE=q.stride(0),
        KV_STRIDE=kv.stride(0),
        **_sizes(spec),
        ROPE_DIM=spec.rope_dim,
        BLOCK_NOPE=max(
            next_power_of_2(spec.nope_dim), 32
        ),  # Triton miscompiles 16 with 4-bit codes
        BLOCK_RANK=next_power_of_2(spec.rank),
        BLOCK_ROPE=next_power_of_2(max(spec.rope_dim, 1)),
        INTERLEAVED=spec.interleaved,
        BLOCK_M=tokens,
        BLOCK_K=block_k,
    )
    return queries


def expand(gpu: Gpu, attended: Tensor, spec: Latent) -> Tensor:
    """[rows, heads * v_dim], from the first `rank` columns of [rows, heads, any width]."""
    out = attended.new_empty(len(attended), spec.heads * spec.v_dim)
    tokens, block_k = _tiling(gpu, attended, spec)
    rows = clamp(next_power_of_2(spec.v_dim), 16, 64)
    gate_dim = 0 if spec.gate is None else spec.gate.shape[1] // spec.heads
    gpu.launch(
        _mla_expand,
        (spec.heads * cdiv(spec.v_dim, rows), cdiv(len(attended), tokens)),
        *(attended, out, len(attended), spec.gate, gate_dim, *_weights(spec)),
        **_sizes(spec),
        WIDTH=attended.shape[2],
        BLOCK_M=tokens,
        BLOCK_N=rows,
        BLOCK_K=block_k,
        num_stages=3,
    )
    return out


def _tiling(gpu: Gpu, x: Tensor, spec: Latent) -> tuple[int, int]:
    """`BLOCK_M` and `BLOCK_K`. The latter lies within one quantisation group, but for NVFP4."""
    block_k = clamp(next_power_of_2(spec.rank), 32, 256 // x.itemsize)
    if spec.nope_dim > 128 and not gpu.large_tiles:
        block_k = min(block_k, 128 // x.itemsize)
    if isinstance(spec.weight, Packed) and spec.weight.group < spec.rank:
        block_k = min(block_k, max(spec.weight.group, 32))
    return 64 if x.itemsize == 2 and (len(x) > 16 or gpu.batch_invariant) else 16, block_k


def _weights(spec: Latent) -> tuple[Any, ...]:
    """A kernel's arguments from `lora_a` to `GROUP`. A LoRA rank is padded to a multiple of 16."""
    lora_a, lora_b = spec.lora or (None, None)
    return lora_a, lora_b, 0 if lora_a is None else len(lora_a), *weight_arguments(spec.weight)


def _sizes(spec: Latent) -> dict[str, int]:
    return {
        "HEADS": spec.heads,
        "NOPE_DIM": spec.nope_dim,
        "V_DIM": spec.v_dim,
        "KV_RANK": spec.rank,
    }
