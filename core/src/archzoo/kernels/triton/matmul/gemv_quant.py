"""GEMV with a quantised weight, and the same fusions as `gemv.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, Packed, Routing, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate_outputs,
    norm_arguments,
    pdl_trigger,
    pdl_wait,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.dequant import weight_arguments
from archzoo.kernels.triton.matmul.dequant_gemv import load_eight, load_spans, span_products
from archzoo.kernels.triton.matmul.gemv import layer_norm_stats
from archzoo.kernels.triton.matmul.gemv_moe import expert_offsets, moe_grid, weighted_biases


@triton.jit
def _quant_gemv(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    factor: tl.tensor,
    expert_ids: tl.tensor,
    expert_weights: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    gamma: tl.tensor,
    beta: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    KIND: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMMED_EXPERTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr,
    THREADS: tl.constexpr,
    PRELOADED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = 32 if weight.dtype.element_ty == tl.uint8 else 16
    SPANS: tl.constexpr = K // SPAN
    GROUPS: tl.constexpr = K // max(GROUP, SPAN)
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    MOE_GATE_UP: tl.constexpr = FUNCTION is not None and expert_ids is not None
    MOE_DOWN: tl.constexpr = FUNCTION is None and expert_ids is not None
    block, choice = tl.program_id(0), tl.program_id(1)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)
    starts = (0,)
    if MOE_GATE_UP:
        pdl_wait(PDL)
        starts = (tl.load(expert_ids + choice).to(tl.int64) * (2 * N if GATED else N),)
        factor *= tl.load(expert_weights + choice)
        if starts[0] < 0:
            tl.store(out + choice * N + n, 0.0, mask=n < N)
            return
    pdl_trigger(PDL)

    if MOE_DOWN:
        starts = expert_offsets(expert_ids, N, SUMMED_EXPERTS)
    row = weight_rows(block, N, BLOCK_N, GATED)
    matrix = weight.to(tl.pointer_type(tl.int32)), scales, zeros, row[:, None].to(tl.int64), starts
    preloaded = ()
    for i in tl.static_range(PRELOADED):
        preloaded += (load_spans(*matrix, i * THREADS, SPANS, GROUPS, THREADS),)
    if bias is not None and MOE_DOWN:
        biases = weighted_biases(bias + row, expert_weights, starts)
    elif bias is not None:
        biases = tl.load(bias + starts[0] + row).to(tl.float32)
    pdl_wait(PDL)  # a second wait keeps ptxas from sinking the loads above

    if residual is not None:
        added = tl.load(residual + n, mask=n < N).to(tl.float32)
    if CENTERED:
        mean, rstd = layer_norm_stats(x, eps, K)
    acc, squares = tl.zeros((BLOCK_N, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
    for i in tl.static_range(triton.cdiv(SUMMED_EXPERTS * SPANS, THREADS)):
        spans = (
            preloaded[i]
            if i < PRELOADED
            else load_spans(*matrix, i * THREADS, SPANS, GROUPS, THREADS)
        )
        span = i * THREADS + tl.arange(0, THREADS)
        inputs = ()
        for piece in tl.static_range(SPAN // 8):
            column, valid = span * SPAN + 8 * piece, span < SUMMED_EXPERTS * SPANS
            values = load_eight(x, column, valid)
            if gamma is not None:
                if CENTERED:
                    values = tl.where(valid[:, None], (values - mean) * rstd, 0.0)
                else:
                    squares += tl.sum(values * values, 1)
                values *= load_eight(gamma, column, valid) + offset
                if beta is not None:
                    values += load_eight(beta, column, valid)
            inputs += (values,)
        acc += span_products(spans, inputs, KIND, zeros is not None)
    y = tl.sum(acc, 1)
    if gamma is not None and not CENTERED:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += biases
    result = activate_outputs(y, FUNCTION, GATED, LIMIT, UP_OFFSET) * factor
    if residual is not None:
        result += added
    tl.store(out + choice * N + n, result, mask=n < N)


def fits(weight: Packed) -> bool:
    """Whether every row is a whole number of 16-byte spans."""
    return weight.codes.shape[-1] % 16 == 0 and weight.codes.data_ptr() % 16 == 0


def tiling(gpu: Gpu, spans: int, routed: bool) -> tuple[int, int, int]:
    """A program's weight rows, its threads, and the tiles that it loads before the wait."""
    threads = clamp(next_power_of_2(spans), 32, 128 if spans <= 256 else 256)
    # Dequantising is the bottleneck, so few threads may idle in the last tile.
    while threads > 32 and routed and cdiv(spans, threads) * threads > 1.15 * spans:
        threads //= 2
    rows = 32 if gpu.interpreted else 4 if routed else 8
    return rows, threads, min(cdiv(spans, threads), 3 if routed else 2)


def quant_gemv(
    gpu: Gpu,
    x: Tensor,
    weight: Packed,
    *,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    act: Act | None = None,
    add: Add | None = None,
    routing: Routing | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `gemv`."""
    rows, width = weight.shape[-2:]
    outputs, columns, summed_experts = moe_grid(rows, act, routing)
    spans = summed_experts * weight.codes.shape[-1] // 16
    block_n, threads, preloaded = tiling(gpu, spans, routing is not None)
    out = x.new_empty(columns, outputs, dtype=dtype)
    residual, factor = add or Add()
    gpu.launch(
        _quant_gemv,
        (cdiv(rows, block_n), columns),
        *(x, out, bias, residual, float(factor)),
        *(routing or (None, None)),
        *weight_arguments(weight),
        *norm_arguments(norm),
        KIND=weight.kind,
        N=outputs,
        K=width,
        SUMMED_EXPERTS=summed_experts,
        **act_options(act),
        BLOCK_N=block_n,
        THREADS=threads,
        PRELOADED=preloaded,
        num_warps=threads // 32,
    )
    return out
