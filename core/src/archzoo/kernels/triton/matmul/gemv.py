"""One row times a matrix, with the norm before it and the activation or the add after it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, Routing, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    load_upto,
    norm_arguments,
    signal,
    wait,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.matmul.gemm import finish
from archzoo.kernels.triton.matmul.gemv_moe import first_rows, mixed_biases, spread


class Tiling(NamedTuple):
    rows: int
    """Weight rows that a program owns, over the whole of their length."""
    chunk: int
    warps: int
    held: int
    """Chunks loaded into registers before the wait."""


def tiling(gpu: Gpu, width: int, routed: bool, gated: bool) -> Tiling:
    """For rows of this width. A thread does best with about 16 loads in flight at once."""
    whole = power_of_two(width)
    # An expert's first product cannot fetch ahead, so it asks for whole rows in one go.
    chunk = clamp(whole if routed and gated else whole // 4, min(whole, 512), 2048)
    return Tiling(32 if gpu.interpreted else 4, chunk, max(chunk // 256, 1), 8 if routed else 4)


@triton.jit
def _weights(
    rows: tl.tensor, start: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    k = start + tl.arange(0, CHUNK)[None, :]
    if start + CHUNK <= K:
        w = tl.load(rows + k, eviction_policy="evict_first")
    else:
        w = tl.load(rows + k, mask=k < K, other=0.0, eviction_policy="evict_first")
    return w


@triton.jit
def _vector(x: tl.tensor, start: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    k = start + tl.arange(0, CHUNK)[None, :]
    return load_upto(x + k, k, K, 1 if start + CHUNK <= K else CHUNK)


@triton.jit
def moments(x: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> Any:
    """A row's mean, and one over its standard deviation."""
    BLOCK: tl.constexpr = triton.next_power_of_2(K)
    k = tl.arange(0, BLOCK)
    values = load_upto(x + k, k, K, BLOCK).to(tl.float32)
    mean = tl.sum(values) / K
    values = tl.where(k < K, values - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(values * values) / K + eps)


@triton.jit
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    expert_ids: tl.tensor,
    expert_weights: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMMED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    HELD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (K + CHUNK - 1) // CHUNK
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    FANS_OUT: tl.constexpr = GATED and expert_ids is not None
    MIXES: tl.constexpr = not GATED and expert_ids is not None
    block, choice = tl.program_id(0), tl.program_id(1)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)
    starts = (0,)
    if FANS_OUT:
        wait(HOPPER)
        starts = (tl.load(expert_ids + choice).to(tl.int64) * (2 * N),)
        scale *= tl.load(expert_weights + choice)
        if starts[0] < 0:
            tl.store(out + choice * N + n, 0.0, mask=n < N)
            return
    signal(HOPPER)

    if MIXES:
        starts = first_rows(expert_ids, N, SUMMED)
    row = weight_rows(block, N, ROWS, GATED)
    rows = weight + row[:, None].to(tl.int64) * K
    matrices = ()
    for j in tl.static_range(SUMMED):
        matrices += (rows + starts[j] * K,)
    held, held_gains = (), ()
    for i in tl.static_range(HELD):
        held += (_weights(matrices[i // CHUNKS], i % CHUNKS * CHUNK, K, CHUNK),)
        if gain is not None:
            held_gains += (_vector(gain, i * CHUNK, K, CHUNK),)
    if bias is not None and MIXES:
        biases = mixed_biases(bias + row, expert_weights, starts)
    elif bias is not None:
        biases = tl.load(bias + starts[0] + row).to(tl.float32)
    if not FANS_OUT:
        wait(HOPPER)

    if residual is not None:
        added = load_upto(residual + n, n, N, OUTPUTS).to(tl.float32)
    if CENTERED:
        mean, inverse = moments(x, eps, K)
    products = tl.zeros((ROWS, CHUNK), tl.float32)
    squares = tl.zeros((1, CHUNK), tl.float32)
    for i in tl.static_range(SUMMED * CHUNKS):
        if i < HELD:
            w = held[i]
        else:
            w = _weights(matrices[i // CHUNKS], i % CHUNKS * CHUNK, K, CHUNK)
        values = _vector(x + i // CHUNKS * K, i % CHUNKS * CHUNK, K, CHUNK).to(tl.float32)
        if gain is not None:
            if CENTERED:
                values = (values - mean) * inverse
            else:
                squares += values * values
            if i < HELD:
                values *= held_gains[i].to(tl.float32) + offset
            else:
                values *= _vector(gain, i * CHUNK, K, CHUNK).to(tl.float32) + offset
            if shift is not None:
                values += _vector(shift, i * CHUNK, K, CHUNK).to(tl.float32)
        products += w.to(tl.float32) * values
    y = tl.sum(products, 1)
    if gain is not None and not CENTERED:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += biases
    result = finish(y, FUNCTION, GATED, LIMIT, UP_OFFSET) * scale
    if residual is not None:
        result += added
    tl.store(out + choice * N + n, result, mask=n < N)


def gemv(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    act: Act | None = None,
    add: Add | None = None,
    routing: Routing | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """With `routing`, a gated product takes one row to one for each choice; a plain one, back."""
    assert norm is None or norm.centered or norm.bias is None, "RMSNorm has no bias"
    rows, width = weight.shape[-2:]
    outputs, columns, summed = spread(rows, act, routing)
    tile = tiling(gpu, width, routing is not None, outputs < rows)
    held = min(tile.held, cdiv(width, tile.chunk) * summed)
    out = x.new_empty(columns, outputs, dtype=dtype)
    residual, scale = add or Add()
    gpu.launch(
        _gemv,
        (cdiv(rows, tile.rows), columns),
        *(x, weight, out, bias, residual, float(scale)),
        *(routing or (None, None)),
        *norm_arguments(norm),
        N=outputs,
        K=width,
        SUMMED=summed,
        **act_options(act),
        ROWS=tile.rows,
        CHUNK=tile.chunk,
        HELD=held,
        num_warps=tile.warps,
    )
    return out
