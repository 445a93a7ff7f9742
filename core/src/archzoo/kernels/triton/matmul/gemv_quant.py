"""One row times a quantised matrix, with all that `gemv.py` does before and after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, Packed, Routing, cdiv
from archzoo.kernels.triton.common import act_options, norm_arguments, signal, wait, weight_rows
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.matmul.dequant import weight_arguments
from archzoo.kernels.triton.matmul.dequant_gemv import load_eight, load_spans, span_products
from archzoo.kernels.triton.matmul.gemm import finish
from archzoo.kernels.triton.matmul.gemv import moments
from archzoo.kernels.triton.matmul.gemv_moe import first_rows, mixed_biases, spread


@triton.jit
def _packed_gemv(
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
    gain: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    KIND: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SUMMED: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    HELD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = 32 if weight.dtype.element_ty == tl.uint8 else 16
    SPANS: tl.constexpr = K // SPAN
    GROUPS: tl.constexpr = K // GROUP
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    FANS_OUT: tl.constexpr = GATED and expert_ids is not None
    MIXES: tl.constexpr = not GATED and expert_ids is not None
    block, choice = tl.program_id(0), tl.program_id(1)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)
    starts = (0,)
    if FANS_OUT:
        wait(HOPPER)
        starts = (tl.load(expert_ids + choice).to(tl.int64) * (2 * N),)
        factor *= tl.load(expert_weights + choice)
        if starts[0] < 0:
            tl.store(out + choice * N + n, 0.0, mask=n < N)
            return
    signal(HOPPER)

    if MIXES:
        starts = first_rows(expert_ids, N, SUMMED)
    row = weight_rows(block, N, ROWS, GATED)
    matrix = weight.to(tl.pointer_type(tl.int32)), scales, zeros, row[:, None].to(tl.int64), starts
    held = ()
    for i in tl.static_range(HELD):
        held += (load_spans(*matrix, i * THREADS, SPANS, GROUPS, THREADS),)
    if bias is not None and MIXES:
        biases = mixed_biases(bias + row, expert_weights, starts)
    elif bias is not None:
        biases = tl.load(bias + starts[0] + row).to(tl.float32)
    wait(HOPPER)  # a second wait keeps the assembler from putting off the loads above

    if residual is not None:
        added = tl.load(residual + n, mask=n < N).to(tl.float32)
    if CENTERED:
        mean, inverse = moments(x, eps, K)
    total, squares = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
    for i in tl.static_range((SUMMED * SPANS + THREADS - 1) // THREADS):
        spans = held[i] if i < HELD else load_spans(*matrix, i * THREADS, SPANS, GROUPS, THREADS)
        span = i * THREADS + tl.arange(0, THREADS)
        inputs = ()
        for piece in tl.static_range(SPAN // 8):
            column, valid = span * SPAN + 8 * piece, span < SUMMED * SPANS
            values = load_eight(x, column, valid)
            if gain is not None:
                if CENTERED:
                    values = tl.where(valid[:, None], (values - mean) * inverse, 0.0)
                else:
                    squares += tl.sum(values * values, 1)
                values *= load_eight(gain, column, valid) + offset
                if shift is not None:
                    values += load_eight(shift, column, valid)
            inputs += (values,)
        total += span_products(spans, inputs, KIND, zeros is not None)
    y = tl.sum(total, 1)
    if gain is not None and not CENTERED:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += biases
    result = finish(y, FUNCTION, GATED, LIMIT, UP_OFFSET) * factor
    if residual is not None:
        result += added
    tl.store(out + choice * N + n, result, mask=n < N)


def fits(weight: Packed) -> bool:
    """Whether every row is a whole number of 16-byte spans."""
    return weight.codes.shape[-1] % 16 == 0 and weight.codes.data_ptr() % 16 == 0


def tiling(gpu: Gpu, spans: int, routed: bool) -> tuple[int, int, int]:
    """Rows for a program, its threads, and the chunks that it loads before the wait."""
    threads = clamp(power_of_two(spans), 32, 128 if spans <= 256 else 256)
    # Unpacking is what takes the time, so few threads may idle in the last chunk.
    while threads > 32 and routed and cdiv(spans, threads) * threads > 1.15 * spans:
        threads //= 2
    rows = 32 if gpu.interpreted else 4 if routed else 8
    return rows, threads, min(cdiv(spans, threads), 3 if routed else 2)


def packed_gemv(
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
    """With `routing`, a gated product takes one row to one for each choice; a plain one, back."""
    rows, width = weight.shape[-2:]
    outputs, columns, summed = spread(rows, act, routing)
    spans = summed * weight.codes.shape[-1] // 16
    tile_rows, threads, held = tiling(gpu, spans, routing is not None)
    out = x.new_empty(columns, outputs, dtype=dtype)
    residual, factor = add or Add()
    gpu.launch(
        _packed_gemv,
        (cdiv(rows, tile_rows), columns),
        *(x, out, bias, residual, float(factor)),
        *(routing or (None, None)),
        *weight_arguments(weight),
        *norm_arguments(norm),
        KIND=weight.kind,
        N=outputs,
        K=width,
        SUMMED=summed,
        **act_options(act),
        ROWS=tile_rows,
        THREADS=threads,
        HELD=held,
        num_warps=threads // 32,
    )
    return out
