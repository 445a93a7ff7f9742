"""Latent attention's products by head: absorbing before it, with the cache write, and expanding.

Both read the weight where it lies, packed or not, so no copy of it can go stale.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.mla import cache_scale
from archzoo.kernels.specs import Latent, LayerCache, Packed, cdiv
from archzoo.kernels.triton.attention.online_softmax import cached
from archzoo.kernels.triton.attention.qk_prep import prepared
from archzoo.kernels.triton.common import dot, prefetch, signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.matmul.dequant import dequantised, load_codes, weight_arguments
from archzoo.kernels.triton.matmul.gemm import multiply


@triton.jit
def _turned(
    source: tl.tensor,
    rotation: tl.tensor,
    row: tl.tensor,
    TURNED: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, BLOCK], from a column of pointers and the column of their rows."""
    PREP: tl.constexpr = ("", False, None, TURNED // 2, INTERLEAVED)
    head = tl.zeros((row.shape[0],), tl.int32)
    return prepared(source, head, rotation, row, None, None, 0.0, 0.0, 1, TURNED, BLOCK, PREP)


@triton.jit(do_not_specialize=["count"])
def _absorb(
    q: tl.tensor,
    kv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_scale: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    LOW: tl.constexpr,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    RANK: tl.constexpr,
    TURNED: tl.constexpr,
    P_BLOCK: tl.constexpr,
    R_BLOCK: tl.constexpr,
    T_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes a tile of tokens, one head and some of the latent's columns.

    After those of a tile comes one more for each of its tokens, which writes to the cache.
    """
    CHUNKS: tl.constexpr = (RANK + CHUNK - 1) // CHUNK
    WIDTH: tl.constexpr = RANK + TURNED
    signal(HOPPER)
    job, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * TOKENS
    t = tl.arange(0, T_BLOCK)[None, :]
    dtype = q.dtype.element_ty
    if job >= HEADS * CHUNKS:
        own = first + job - HEADS * CHUNKS
        slot = tl.load(slots + own, mask=own < count, other=-1).to(tl.int64)
        if slot >= 0:
            wait(HOPPER)
            one, r = tl.zeros((1,), tl.int32), tl.arange(0, R_BLOCK)[None, :]
            NORM: tl.constexpr = ("shared", False, None, 0, False)
            kv += own * KV_STRIDE
            latent = prepared(kv, one, None, 0, gain, None, eps, 0.0, 1, RANK, R_BLOCK, NORM)
            key = _turned(kv + RANK, rotation, own + one[:, None], TURNED, T_BLOCK, INTERLEAVED)
            keys += slot * WIDTH
            tl.store(keys + r, cached(latent, keys, key_scale, dtype), mask=r < RANK)
            tl.store(keys + RANK + t, cached(key, keys, key_scale, dtype), mask=t < TURNED)
        return

    head, start, d = job // CHUNKS, job % CHUNKS * CHUNK, tl.arange(0, P_BLOCK)
    row = head * (PLAIN + VALUE) + tl.minimum(d, PLAIN - 1)
    w = load_codes(weight, row, start, RANK, CHUNK, RANK % CHUNK == 0)
    if scales is not None:
        at = row[:, None] * (RANK // GROUP) + start // GROUP
        w = dequantised(w, weight, scales, zeros, at).to(dtype)
    wait(HOPPER)

    token, k = first + tl.arange(0, TOKENS)[:, None], start + tl.arange(0, CHUNK)[None, :]
    real, read = token < count, tl.minimum(token, count - 1)
    source = q + read * Q_STRIDE + head * (PLAIN + TURNED)
    x = tl.load(source + d[None, :], mask=real & (d[None, :] < PLAIN), other=0.0)
    y = dot(x, w, tl.zeros((TOKENS, CHUNK), tl.float32))
    if down is not None:
        # Not (x @ up) @ down, which Triton 3.6 miscompiles for Hopper at 64 tokens.
        change = tl.zeros((P_BLOCK, CHUNK), tl.float32)
        for step in tl.range(0, LOW, 16, num_stages=1):
            j = step + tl.arange(0, 16)
            ups = tl.load(up + row[:, None] * LOW + j[None, :])
            downs = tl.load(down + j[:, None] * RANK + k, mask=k < RANK, other=0.0)
            change = dot(ups, downs, change)
        y = dot(x, change.to(dtype), y)
    target = queries + (token * HEADS + head) * WIDTH
    tl.store(target + k, y, mask=real & (k < RANK))
    if start == 0:
        turned = _turned(source + PLAIN, rotation, read, TURNED, T_BLOCK, INTERLEAVED)
        tl.store(target + RANK + t, turned, mask=real & (t < TURNED))


@triton.jit(do_not_specialize=["count"])
def _expand(
    mixed: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    LOW: tl.constexpr,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    VALUE: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes a tile of tokens, and some rows of one head's value."""
    BLOCKS: tl.constexpr = (VALUE + ROWS - 1) // ROWS
    LENGTH: tl.constexpr = (RANK + CHUNK - 1) // CHUNK * CHUNK
    STORED: tl.constexpr = RANK // 2 if weight.dtype.element_ty == tl.uint8 else RANK
    signal(HOPPER)
    head, start, tile = (
        tl.program_id(0) // BLOCKS,
        tl.program_id(0) % BLOCKS * ROWS,
        tl.program_id(1),
    )
    base, n = head * (PLAIN + VALUE) + PLAIN, start + tl.arange(0, ROWS)
    runs = tl.where(tile == 0, tl.minimum(ROWS, VALUE - start), 0)
    prefetch(weight + (base + start) * STORED, STORED, runs, STORED, 4, HOPPER)
    wait(HOPPER)

    token, row = tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS), base + tl.minimum(n, VALUE - 1)
    x, real = mixed + (token * HEADS + head) * WIDTH, token < count
    y = multiply(x, real, row, 0, weight, scales, zeros, GROUP, RANK, LENGTH, CHUNK)
    if down is not None:
        for step in tl.range(0, LOW, 16, num_stages=1):
            j = step + tl.arange(0, 16)
            low = multiply(x, real, j, 0, down, None, None, RANK, RANK, LENGTH, CHUNK)
            ups = tl.load(up + row[None, :] * LOW + j[:, None])
            y = dot(low.to(ups.dtype), ups, y)
    target = out + (token[:, None] * HEADS + head) * VALUE + n[None, :]
    tl.store(target, y, mask=real[:, None] & (n[None, :] < VALUE))


def absorb_and_store(
    gpu: Gpu, q: Tensor, kv: Tensor, spec: Latent, cache: LayerCache, batch: Batch
) -> Tensor:
    """Queries [rows, heads, rank + turned]. `q` and `kv` may be some columns of a wider tensor."""
    queries = q.new_empty(len(q), spec.heads, spec.rank + spec.turned)
    tokens, chunk = _tiling(gpu, q, spec)
    gpu.launch(
        _absorb,
        (spec.heads * cdiv(spec.rank, chunk) + tokens, cdiv(len(q), tokens)),
        *(q, kv, queries, cache.keys, cache_scale(cache), batch.device.slots, spec.rotation),
        *(spec.norm.weight, float(spec.norm.eps), len(q), *_weights(spec)),
        Q_STRIDE=q.stride(0),
        KV_STRIDE=kv.stride(0),
        **_sizes(spec),
        TURNED=spec.turned,
        P_BLOCK=max(power_of_two(spec.plain), 32),  # Triton miscompiles 16 with 4-bit codes
        R_BLOCK=power_of_two(spec.rank),
        T_BLOCK=power_of_two(spec.turned),
        INTERLEAVED=spec.interleaved,
        TOKENS=tokens,
        CHUNK=chunk,
    )
    return queries


def expand(gpu: Gpu, mixed: Tensor, spec: Latent) -> Tensor:
    """[rows, heads * value_size], from the first `rank` columns of [rows, heads, any width]."""
    out = mixed.new_empty(len(mixed), spec.heads * spec.value_size)
    tokens, chunk = _tiling(gpu, mixed, spec)
    rows = clamp(power_of_two(spec.value_size), 16, 64)
    gpu.launch(
        _expand,
        (spec.heads * cdiv(spec.value_size, rows), cdiv(len(mixed), tokens)),
        *(mixed, out, len(mixed), *_weights(spec)),
        **_sizes(spec),
        WIDTH=mixed.shape[2],
        TOKENS=tokens,
        ROWS=rows,
        CHUNK=chunk,
        num_stages=3,
    )
    return out


def _tiling(gpu: Gpu, x: Tensor, spec: Latent) -> tuple[int, int]:
    """Tokens in a tile, and columns of the weight in a chunk, which lies within a group."""
    chunk = clamp(power_of_two(spec.rank), 32, 256 // x.itemsize)
    if spec.plain > 128 and not gpu.large_tiles:
        chunk = min(chunk, 128 // x.itemsize)
    if isinstance(spec.weight, Packed) and spec.weight.group < spec.rank:
        chunk = min(chunk, spec.weight.group)
    return 64 if x.itemsize == 2 and (len(x) > 16 or gpu.batch_invariant) else 16, chunk


def _weights(spec: Latent) -> tuple[Any, ...]:
    """A kernel's arguments from `down` to `GROUP`. An adapter's rank is a multiple of 16."""
    down, up = spec.lora or (None, None)
    return down, up, 0 if down is None else len(down), *weight_arguments(spec.weight)


def _sizes(spec: Latent) -> dict[str, int]:
    return {"HEADS": spec.heads, "PLAIN": spec.plain, "VALUE": spec.value_size, "RANK": spec.rank}
