"""GEMV for one token, fused with the norm before it and the activation or residual add after."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, Routing, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate_outputs,
    load_upto,
    norm_arguments,
    norm_stats,
    pdl_trigger,
    pdl_wait,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.gemv_moe import expert_offsets, moe_grid, weighted_biases


class Tiling(NamedTuple):
    block_n: int
    """Weight rows that a program owns. There is no split-K."""
    block_k: int
    warps: int
    preloaded: int
    """Tiles of the weight that are loaded into registers before the wait."""


def tiling(gpu: Gpu, width: int, routed: bool, activated: bool) -> Tiling:
    """For rows of this width. A thread does best with about 16 loads in flight at once."""
    whole = next_power_of_2(width)
    # An expert's gate_up must wait for the routing and cannot preload, so it loads whole rows.
    block_k = clamp(whole if routed and activated else whole // 4, min(whole, 512), 2048)
    if -width % block_k >= 1024:  # half of the last tile would be padding
        block_k //= 2
    return Tiling(32 if gpu.interpreted else 4, block_k, max(block_k // 256, 1), 8 if routed else 4)


def beats_gemm(tokens: int, weight: Tensor) -> bool:
    """For a router's few outputs, the GEMM has too few tiles and each walks all of K alone."""
    small = len(weight) <= 512 and tokens <= 128
    return small and next_power_of_2(tokens) * weight.numel() < 1 << 24


@triton.jit
def _weights(
    rows: tl.tensor, start: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    k = start + tl.arange(0, BLOCK_K)[None, :]
    if start + BLOCK_K <= K:
        w = tl.load(rows + k, eviction_policy="evict_first")
    else:
        w = tl.load(rows + k, mask=k < K, other=0.0, eviction_policy="evict_first")
    return w


@triton.jit
def _vector(x: tl.tensor, start: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    k = start + tl.arange(0, BLOCK_K)[None, :]
    return load_upto(x + k, k, K, 1 if start + BLOCK_K <= K else BLOCK_K)


@triton.jit
def layer_norm_stats(x: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> Any:
    """The mean and rstd of the row at `x`."""
    BLOCK: tl.constexpr = triton.next_power_of_2(K)
    k = tl.arange(0, BLOCK)
    values = load_upto(x + k, k, K, BLOCK).to(tl.float32)
    mean, _, rstd = norm_stats(values, k < K, eps, K, True)
    return mean, rstd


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
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMMED_EXPERTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRELOADED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    K_TILES: tl.constexpr = triton.cdiv(K, BLOCK_K)
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    MOE_GATE_UP: tl.constexpr = FUNCTION is not None and expert_ids is not None
    MOE_DOWN: tl.constexpr = FUNCTION is None and expert_ids is not None
    block, choice = tl.program_id(0), tl.program_id(1)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)
    starts = (0,)
    if expert_ids is None:  # the grid's columns are tokens
        x += choice * K
    if MOE_GATE_UP:
        pdl_wait(PDL)
        starts = (tl.load(expert_ids + choice).to(tl.int64) * (2 * N if GATED else N),)
        scale *= tl.load(expert_weights + choice)
        if starts[0] < 0:
            tl.store(out + choice * N + n, 0.0, mask=n < N)
            return
    pdl_trigger(PDL)

    if MOE_DOWN:
        starts = expert_offsets(expert_ids, N, SUMMED_EXPERTS)
    row = weight_rows(block, N, BLOCK_N, GATED)
    rows = weight + row[:, None].to(tl.int64) * K
    matrices = ()
    for j in tl.static_range(SUMMED_EXPERTS):
        matrices += (rows + starts[j] * K,)
    preloaded, preloaded_gammas = (), ()
    for i in tl.static_range(PRELOADED):
        preloaded += (_weights(matrices[i // K_TILES], i % K_TILES * BLOCK_K, K, BLOCK_K),)
        if gamma is not None:
            preloaded_gammas += (_vector(gamma, i * BLOCK_K, K, BLOCK_K),)
    if bias is not None and MOE_DOWN:
        biases = weighted_biases(bias + row, expert_weights, starts)
    elif bias is not None:
        biases = tl.load(bias + starts[0] + row).to(tl.float32)
    if not MOE_GATE_UP:
        pdl_wait(PDL)

    if residual is not None:
        added = load_upto(residual + n, n, N, OUTPUTS).to(tl.float32)
    if CENTERED:
        mean, rstd = layer_norm_stats(x, eps, K)
    products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for i in tl.static_range(SUMMED_EXPERTS * K_TILES):
        if i < PRELOADED:
            w = preloaded[i]
        else:
            w = _weights(matrices[i // K_TILES], i % K_TILES * BLOCK_K, K, BLOCK_K)
        values = _vector(x + i // K_TILES * K, i % K_TILES * BLOCK_K, K, BLOCK_K).to(tl.float32)
        if gamma is not None:
            if CENTERED:
                values = (values - mean) * rstd
            else:
                squares += values * values
            if i < PRELOADED:
                values *= preloaded_gammas[i].to(tl.float32) + offset
            else:
                values *= _vector(gamma, i * BLOCK_K, K, BLOCK_K).to(tl.float32) + offset
            if beta is not None:
                values += _vector(beta, i * BLOCK_K, K, BLOCK_K).to(tl.float32)
        products += w.to(tl.float32) * values
    y = tl.sum(products, 1)
    if gamma is not None and not CENTERED:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += biases
    result = activate_outputs(y, FUNCTION, GATED, LIMIT, UP_OFFSET) * scale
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
    """With `routing` and `act`, a row for each chosen expert; with `routing` alone, their sum.

    With neither `routing` nor `add`, `x` may have several rows. Each reads the whole weight.
    """
    assert norm is None or norm.centered or norm.bias is None, "RMSNorm has no bias"
    rows, width = weight.shape[-2:]
    outputs, columns, summed_experts = moe_grid(rows, act, routing)
    columns = len(x) if routing is None else columns
    tile = tiling(gpu, width, routing is not None, act is not None)
    preloaded = min(tile.preloaded, cdiv(width, tile.block_k) * summed_experts)
    out = x.new_empty(columns, outputs, dtype=dtype)
    residual, scale = add or Add()
    gpu.launch(
        _gemv,
        (cdiv(rows, tile.block_n), columns),
        *(x, weight, out, bias, residual, float(scale)),
        *(routing or (None, None)),
        *norm_arguments(norm),
        N=outputs,
        K=width,
        SUMMED_EXPERTS=summed_experts,
        **act_options(act),
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        PRELOADED=preloaded,
        num_warps=tile.warps,
    )
    return out
