"""QK norm, clipping, RoPE and the KV cache write: a kernel before prefill, inlined in decode."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep, cdiv
from archzoo.kernels.triton.attention.online_softmax import cache_arguments, to_cache
from archzoo.kernels.triton.common import clip, load_upto, norm_stats, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2


@triton.jit
def _contiguous(index: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Tell the compiler that indices count up in aligned runs, so that loads are vectorised."""
    return tl.max_contiguous(tl.multiple_of(index, RUN), RUN)


@triton.jit
def _affine(
    x: tl.tensor,
    at: tl.tensor,
    valid: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    x *= tl.load(gamma + at, mask=valid, other=0.0).to(tl.float32) + offset
    if beta is not None:
        x += tl.load(beta + at, mask=valid, other=0.0).to(tl.float32)
    return x


@triton.jit
def norm_and_rope(
    source: tl.tensor,
    head: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PREP: tl.constexpr,
) -> tl.tensor:
    """Norm, clip and rotate some of a token's `HEADS` heads: fp32 [len(head), BLOCK_D], padded."""
    SCOPE: tl.constexpr = PREP[0]
    CENTERED: tl.constexpr = PREP[1]
    CLIP: tl.constexpr = PREP[2]
    PAIRS: tl.constexpr = PREP[3]
    INTERLEAVED: tl.constexpr = PREP[4]
    RUN: tl.constexpr = PAIRS & -PAIRS
    d = tl.arange(0, BLOCK_D)
    valid, rotated = d[None, :] < HEAD_DIM, d[None, :] < 2 * PAIRS
    start = head[:, None] * HEAD_DIM
    # Loads of one shape get one layout; a narrower one would go through shared memory.
    zero_column = tl.zeros_like(start)
    x = tl.load(source + start + d[None, :], mask=valid, other=0.0).to(tl.float32)
    if PAIRS > 0:
        if INTERLEAVED:
            pair, partner, second = (d // 2)[None, :], (d ^ 1)[None, :], d % 2 == 1
        else:
            second = d >= PAIRS
            pair = _contiguous(tl.where(second, d - PAIRS, d), RUN)[None, :]
            partner = _contiguous(tl.where(second, d - PAIRS, d + PAIRS), RUN)[None, :]
        other = tl.load(source + start + partner, mask=rotated, other=0.0).to(tl.float32)
        angles = rotation + row * (2 * PAIRS) + zero_column + pair
        cos = tl.load(angles, mask=rotated, other=1.0)
        sin = tl.load(angles + PAIRS, mask=rotated, other=0.0)
    if gamma is not None:
        if SCOPE == "all":
            k = tl.arange(0, triton.next_power_of_2(HEADS * HEAD_DIM))[None, :]
            whole = tl.load(source + k, mask=k < HEADS * HEAD_DIM, other=0.0).to(tl.float32)
            mean, _, rstd = norm_stats(whole, k < HEADS * HEAD_DIM, eps, HEADS * HEAD_DIM, CENTERED)
        else:
            mean, _, rstd = norm_stats(x, valid, eps, HEAD_DIM, CENTERED)
        weight_row = zero_column if SCOPE == "shared" else start
        x = _affine((x - mean) * rstd, weight_row + d[None, :], valid, gamma, beta, offset)
        x = tl.where(valid, x, 0.0)
        if PAIRS > 0:
            other = _affine(
                (other - mean) * rstd, weight_row + partner, rotated, gamma, beta, offset
            )
    x = clip(x, CLIP)
    if PAIRS > 0:
        x = x * cos + clip(other, CLIP) * tl.where(second[None, :], sin, -sin)
    return x


@triton.jit
def load_values(
    source: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PREP: tl.constexpr,
) -> tl.tensor:
    """Norm and clip some of a token's values, the last part of its row: fp32, padded."""
    EPS: tl.constexpr = PREP[5]
    FIRST: tl.constexpr = (HEADS + (PREP[6] - 1) * KV_HEADS) * HEAD_DIM
    d = tl.arange(0, BLOCK_V)[None, :]
    v = load_upto(source + (FIRST + head[:, None] * V_DIM) + d, d, V_DIM, BLOCK_V)
    v = v.to(tl.float32)
    if EPS is not None:
        v *= norm_stats(v, d < V_DIM, EPS, V_DIM, False)[2]
    return clip(v, PREP[2])


@triton.jit
def _prepare_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    slots: tl.tensor,
    decoding: tl.tensor,
    rotation: tl.tensor,
    query_scale: tl.tensor,
    q_gamma: tl.tensor,
    q_beta: tl.tensor,
    k_gamma: tl.tensor,
    k_beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    PREP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    QKV_WIDTH: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    KV_PARTS: tl.constexpr = PREP[6]
    # Attention reads the cache only after its wait, so it may start now.
    pdl_trigger(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    selected = (slot >= 0) & (row >= tl.load(decoding))
    pdl_wait(PDL)
    source = qkv + row * QKV_WIDTH
    d, e = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]

    head = tl.program_id(1) * Q_TILE + tl.arange(0, Q_TILE)
    kv_head = tl.program_id(1) * KV_TILE + tl.arange(0, KV_TILE)
    q_read, kv_read = tl.minimum(head, HEADS - 1), tl.minimum(kv_head, KV_HEADS - 1)
    if KV_PARTS > 0:
        v = load_values(source, kv_read, HEADS, KV_HEADS, HEAD_DIM, V_DIM, BLOCK_V, PREP)
    q = norm_and_rope(
        source, q_read, rotation, row, q_gamma, q_beta, eps, offset, HEADS, HEAD_DIM, BLOCK_D, PREP
    )
    if KV_PARTS > 0:
        source += HEADS * HEAD_DIM
        k = norm_and_rope(
            source,
            kv_read,
            rotation,
            row,
            k_gamma,
            k_beta,
            eps,
            offset,
            KV_HEADS,
            HEAD_DIM,
            BLOCK_D,
            PREP,
        )
    if query_scale is not None:
        q *= tl.load(query_scale + row)
    target = queries + (row * HEADS + head[:, None]) * HEAD_DIM + d
    tl.store(target, q, mask=(head[:, None] < HEADS) & (d < HEAD_DIM))
    if KV_PARTS > 0:
        at = kv_head[:, None].to(tl.int64) * head_stride + slot * SLOT_STRIDE
        stored = selected & (kv_head[:, None] < KV_HEADS)
        dtype = qkv.dtype.element_ty
        tl.store(keys + (at + d), to_cache(k, keys, key_scale, dtype), stored & (d < HEAD_DIM))
        tl.store(values + (at + e), to_cache(v, values, value_scale, dtype), stored & (e < V_DIM))


def prep_arguments(prep: QKPrep, spec: AttentionSpec) -> tuple[Any, ...]:
    """A kernel's arguments from `rotation` to `PREP`. Both norms are of one kind."""
    q_norm, k_norm = prep.q_norm, prep.q_norm if prep.parts == "q" else prep.k_norm
    pairs = 0 if prep.rotation is None else prep.rotation.shape[1] // 2
    scope, centered, norms = "", False, (None, None, None, None, 0.0, 0.0)
    if q_norm is not None and k_norm is not None:
        whole = q_norm.weight.shape[-1] > spec.head_dim
        scope = "all" if whole else "shared" if q_norm.weight.ndim == 1 else "per_head"
        centered = q_norm.centered
        norms = (*q_norm[:2], *k_norm[:2], float(q_norm.eps), float(q_norm.offset))
    limit = None if prep.clip is None else float(prep.clip)
    return (
        prep.rotation,
        prep.query_scale,
        *norms,
        (scope, centered, limit, pairs, prep.interleaved, prep.v_norm_eps, len(prep.parts) - 1),
    )


def prepare_and_store(
    gpu: Gpu,
    qkv: Tensor,
    prep: QKPrep,
    spec: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    skip: Tensor,
) -> Tensor:
    """Queries [rows, heads, head_dim]. Keys and values are stored from row `skip[0]` on."""
    queries = qkv.new_empty(len(qkv), spec.heads, spec.head_dim)
    block_d = next_power_of_2(spec.head_dim)
    q_tile = min(next_power_of_2(spec.heads), 2048 // block_d)
    columns = cdiv(spec.heads, q_tile)
    gpu.launch(
        _prepare_and_store,
        (len(qkv), columns),
        *(qkv, queries, *cache_arguments(cache), batch.device.slots, skip),
        *prep_arguments(prep, spec),
        HEADS=spec.heads,
        KV_HEADS=spec.kv_heads,
        HEAD_DIM=spec.head_dim,
        BLOCK_D=block_d,
        V_DIM=spec.v_dim,
        BLOCK_V=next_power_of_2(spec.v_dim),
        QKV_WIDTH=qkv.shape[1],
        SLOT_STRIDE=cache.keys.stride(1),
        Q_TILE=q_tile,
        KV_TILE=next_power_of_2(cdiv(spec.kv_heads, columns)),
        num_warps=clamp(q_tile * block_d // 512, 1, 4),
    )
    return queries
