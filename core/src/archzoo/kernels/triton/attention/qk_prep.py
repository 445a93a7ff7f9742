"""QK norm, clipping, rotary and the cache write: a kernel for prefill, a piece of decode's."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep, cdiv
from archzoo.kernels.triton.attention.online_softmax import cache_arguments, cached
from archzoo.kernels.triton.common import clip, load_upto, signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two


@triton.jit
def _runs(index: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Promise that the indices count up in aligned runs, so that loads can be wide."""
    return tl.max_contiguous(tl.multiple_of(index, RUN), RUN)


@triton.jit
def _moments(x: tl.tensor, valid: tl.tensor, N: tl.constexpr, CENTERED: tl.constexpr) -> Any:
    mean = 0.0
    if CENTERED:
        mean = tl.sum(x, 1, keep_dims=True) / N
        x = tl.where(valid, x - mean, 0.0)
    return mean, tl.sum(x * x, 1, keep_dims=True) / N


@triton.jit
def _affine(
    x: tl.tensor,
    at: tl.tensor,
    valid: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    offset: tl.tensor,
) -> tl.tensor:
    x *= tl.load(gain + at, mask=valid, other=0.0).to(tl.float32) + offset
    if shift is not None:
        x += tl.load(shift + at, mask=valid, other=0.0).to(tl.float32)
    return x


@triton.jit
def prepared(
    source: tl.tensor,
    head: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PREP: tl.constexpr,
) -> tl.tensor:
    """Some of one token's `HEADS` heads, ready to attend: fp32 [len(head), BLOCK], zero-padded."""
    SCOPE: tl.constexpr = PREP[0]
    CENTERED: tl.constexpr = PREP[1]
    CLIP: tl.constexpr = PREP[2]
    PAIRS: tl.constexpr = PREP[3]
    INTERLEAVED: tl.constexpr = PREP[4]
    RUN: tl.constexpr = PAIRS & -PAIRS
    d = tl.arange(0, BLOCK)
    valid, turns = d[None, :] < SIZE, d[None, :] < 2 * PAIRS
    start = head[:, None] * SIZE
    # Loads of one shape get one layout; a narrower one would detour through shared memory.
    each = tl.zeros_like(start)
    x = tl.load(source + start + d[None, :], mask=valid, other=0.0).to(tl.float32)
    if PAIRS > 0:
        if INTERLEAVED:
            pair, partner, second = (d // 2)[None, :], (d ^ 1)[None, :], d % 2 == 1
        else:
            second = d >= PAIRS
            pair = _runs(tl.where(second, d - PAIRS, d), RUN)[None, :]
            partner = _runs(tl.where(second, d - PAIRS, d + PAIRS), RUN)[None, :]
        other = tl.load(source + start + partner, mask=turns, other=0.0).to(tl.float32)
        angles = rotation + row * (2 * PAIRS) + each + pair
        cos = tl.load(angles, mask=turns, other=1.0)
        sin = tl.load(angles + PAIRS, mask=turns, other=0.0)
    if gain is not None:
        if SCOPE == "all":
            k = tl.arange(0, triton.next_power_of_2(HEADS * SIZE))[None, :]
            whole = tl.load(source + k, mask=k < HEADS * SIZE, other=0.0).to(tl.float32)
            mean, variance = _moments(whole, k < HEADS * SIZE, HEADS * SIZE, CENTERED)
        else:
            mean, variance = _moments(x, valid, SIZE, CENTERED)
        inverse = tl.rsqrt(variance + eps)
        own = each if SCOPE == "shared" else start
        x = _affine((x - mean) * inverse, own + d[None, :], valid, gain, shift, offset)
        x = tl.where(valid, x, 0.0)
        if PAIRS > 0:
            other = _affine((other - mean) * inverse, own + partner, turns, gain, shift, offset)
    x = clip(x, CLIP)
    if PAIRS > 0:
        x = x * cos + clip(other, CLIP) * tl.where(second[None, :], sin, -sin)
    return x


@triton.jit
def _store(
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
    q_gain: tl.tensor,
    q_shift: tl.tensor,
    k_gain: tl.tensor,
    k_shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    PREP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    # Attention reads the cache only after its wait, so it may start now.
    signal(HOPPER)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    mine = (slot >= 0) & (row >= tl.load(decoding))
    wait(HOPPER)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * SIZE)
    d = tl.arange(0, BLOCK)[None, :]

    head = tl.program_id(1) * Q_TILE + tl.arange(0, Q_TILE)
    kv_head = tl.program_id(1) * KV_TILE + tl.arange(0, KV_TILE)
    q_read, kv_read = tl.minimum(head, HEADS - 1), tl.minimum(kv_head, KV_HEADS - 1)
    v_at = source + (HEADS + KV_HEADS + kv_read[:, None]) * SIZE + d
    v = clip(load_upto(v_at, d, SIZE, BLOCK).to(tl.float32), PREP[2])
    q = prepared(
        source, q_read, rotation, row, q_gain, q_shift, eps, offset, HEADS, SIZE, BLOCK, PREP
    )
    source += HEADS * SIZE
    k = prepared(
        source, kv_read, rotation, row, k_gain, k_shift, eps, offset, KV_HEADS, SIZE, BLOCK, PREP
    )
    if query_scale is not None:
        q *= tl.load(query_scale + row)
    target = queries + (row * HEADS + head[:, None]) * SIZE + d
    tl.store(target, q, mask=(head[:, None] < HEADS) & (d < SIZE))
    at = kv_head[:, None].to(tl.int64) * head_stride + slot * SIZE + d
    stored = mine & (kv_head[:, None] < KV_HEADS) & (d < SIZE)
    tl.store(keys + at, cached(k, keys, key_scale, qkv.dtype.element_ty), mask=stored)
    tl.store(values + at, cached(v, values, value_scale, qkv.dtype.element_ty), mask=stored)


def prep_arguments(prep: QKPrep, heads: AttentionSpec) -> tuple[Any, ...]:
    """A kernel's arguments from `rotation` to `PREP`. Both norms are of one kind."""
    q_norm, k_norm = prep.q_norm, prep.k_norm
    pairs = 0 if prep.rotation is None else prep.rotation.shape[1] // 2
    scope, centered, norms = "", False, (None, None, None, None, 0.0, 0.0)
    if q_norm is not None and k_norm is not None:
        whole = q_norm.weight.shape[-1] > heads.head_dim
        scope = "all" if whole else "shared" if q_norm.weight.ndim == 1 else "own"
        centered = q_norm.centered
        norms = (*q_norm[:2], *k_norm[:2], float(q_norm.eps), float(q_norm.offset))
    limit = None if prep.clip is None else float(prep.clip)
    return (
        prep.rotation,
        prep.query_scale,
        *norms,
        (scope, centered, limit, pairs, prep.interleaved),
    )


def prepare_and_store(
    gpu: Gpu,
    qkv: Tensor,
    prep: QKPrep,
    heads: AttentionSpec,
    cache: LayerCache,
    batch: Batch,
    skip: Tensor,
) -> Tensor:
    """Queries [rows, heads, size]. Keys and values are stored from row `skip[0]` on."""
    queries = qkv.new_empty(len(qkv), heads.heads, heads.head_dim)
    block = power_of_two(heads.head_dim)
    q_tile = min(power_of_two(heads.heads), 2048 // block)
    columns = cdiv(heads.heads, q_tile)
    gpu.launch(
        _store,
        (len(qkv), columns),
        *(qkv, queries, *cache_arguments(cache), batch.device.slots, skip),
        *prep_arguments(prep, heads),
        HEADS=heads.heads,
        KV_HEADS=heads.kv_heads,
        SIZE=heads.head_dim,
        BLOCK=block,
        Q_TILE=q_tile,
        KV_TILE=power_of_two(cdiv(heads.kv_heads, columns)),
        num_warps=clamp(q_tile * block // 512, 1, 4),
    )
    return queries
