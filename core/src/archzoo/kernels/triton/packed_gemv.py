"""One row times a quantised matrix, at about two instructions for each weight.

Codes are read as 32-bit words. An integer code is masked where it lies and the word is taken for
a denormal float, which is exactly proportional to the code; the input carries the missing power
of two. Zeros and scales are applied once for each thread's span of columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Add, Norm, Packed
from archzoo.kernels.triton.card import Card, blocks, clamp, power_of_two
from archzoo.kernels.triton.common import act_options, norm_arguments, signal, wait, weight_rows
from archzoo.kernels.triton.gemv import finish_row, moments
from archzoo.kernels.triton.packed import weight_arguments

LIFT = tl.constexpr(90)
"""Inputs are multiplied by 2^LIFT, so that their products with denormals are ordinary floats."""


@triton.jit
def _quarters(x: tl.tensor) -> Any:
    """The four entries of a [..., 2, 2] tensor's last two axes, in order."""
    even, odd = tl.split(x)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _eight(vector: tl.tensor, column: tl.tensor, valid: tl.tensor) -> tl.tensor:
    at = column[:, None] + tl.arange(0, 8)[None, :]
    return tl.load(vector + at, mask=valid[:, None], other=0.0).to(tl.float32)


@triton.jit
def _chunk(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    first: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    THREADS: tl.constexpr,
) -> Any:
    """For each row and each span from `first`: its four words, its scale and its zero."""
    at = 4 * first + tl.arange(0, 4 * THREADS)[None, :]
    held = tl.load(
        words + row * (4 * K // SPAN) + at, at < 4 * K // SPAN, 0, eviction_policy="evict_first"
    )
    span = tl.minimum(first + tl.arange(0, THREADS), K // SPAN - 1)[None, :]
    group = tl.reshape(row * (K // GROUP) + span * SPAN // GROUP, (row.shape[0] * THREADS,))
    scale = tl.load(scales + group)
    zero = scale if zeros is None else tl.load(zeros + group)
    return held, scale, zero


@triton.jit
def _term(words: tl.tensor, x: tl.tensor, j: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The j-th code of each word times `x`; for integer codes, times 2^(LIFT - 149) too."""
    if tl.float8e4nv == KIND:
        code = (words >> 8 * j).to(tl.uint8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
        product = code.to(tl.float32) * x[None, :]
    else:
        BITS: tl.constexpr = 4 if tl.uint8 == KIND else 8
        SHIFT: tl.constexpr = 8 if BITS * j >= 24 else 0  # above that lies the exponent
        LOW: tl.constexpr = BITS * j - SHIFT
        code = ((words >> SHIFT) & ((2**BITS - 1) << LOW)).to(tl.float32, bitcast=True)
        product = code * (x * 2.0 ** (LIFT - LOW))[None, :]
    return product


@triton.jit
def _packed_gemv(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    gain: tl.tensor,
    shift: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    CENTERED: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    HELD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    KIND: tl.constexpr = weight.dtype.element_ty
    PER_WORD: tl.constexpr = 8 if tl.uint8 == KIND else 4
    SPAN: tl.constexpr = 4 * PER_WORD
    signal(HOPPER)
    row = weight_rows(tl.program_id(0), N, ROWS, GATED)
    rows, words = row[:, None].to(tl.int64), weight.to(tl.pointer_type(tl.int32))
    held = ()
    for i in tl.static_range(HELD):
        held += (_chunk(words, scales, zeros, rows, i * THREADS, K, GROUP, SPAN, THREADS),)
    biases = 0.0 if bias is None else tl.load(bias + row).to(tl.float32)
    wait(HOPPER)

    if CENTERED:
        mean, inverse = moments(x, eps, K)
    total, squares = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
    for i in tl.static_range((K // SPAN + THREADS - 1) // THREADS):
        if i < HELD:
            packed, scale, zero = held[i]
        else:
            packed, scale, zero = _chunk(
                words, scales, zeros, rows, i * THREADS, K, GROUP, SPAN, THREADS
            )
        if tl.int8 == KIND:
            packed ^= -0x7F7F7F80  # 0x80808080: adds 128 to each code
        quarters = _quarters(tl.reshape(packed, (ROWS, THREADS, 2, 2)))
        span = i * THREADS + tl.arange(0, THREADS)
        products, inputs = tl.zeros((ROWS, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
        for piece in tl.static_range(SPAN // 8):
            column, valid = span * SPAN + 8 * piece, span < K // SPAN
            values = _eight(x, column, valid)
            if gain is not None:
                if CENTERED:
                    values = tl.where(valid[:, None], (values - mean) * inverse, 0.0)
                else:
                    squares += tl.sum(values * values, 1)
                values *= _eight(gain, column, valid) + offset
                if shift is not None:
                    values += _eight(shift, column, valid)
            inputs += tl.sum(values, 1)
            even, odd = tl.split(tl.reshape(values, (THREADS, 2, 2, 2)))
            columns = _quarters(even) + _quarters(odd)
            for j in tl.static_range(8):
                word = quarters[(8 * piece + j) // PER_WORD]
                products += _term(word, columns[j % 2 * 4 + j // 2], j % PER_WORD, KIND)
        if tl.float8e4nv != KIND:
            products *= 2.0 ** (149 - LIFT)
        bottom = 128.0 if tl.int8 == KIND else 8.0 if tl.uint8 == KIND and zeros is None else 0.0
        if zeros is not None:
            products -= (tl.reshape(zero, (ROWS, THREADS)).to(tl.float32) + bottom) * inputs[
                None, :
            ]
        elif tl.float8e4nv != KIND:
            products -= bottom * inputs[None, :]
        total += products * tl.reshape(scale, (ROWS, THREADS)).to(tl.float32)
    y = tl.sum(total, 1)
    if gain is not None and not CENTERED:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    n = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    result = finish_row(y + biases, FUNCTION, GATED, LIMIT, UP_OFFSET) * factor
    if residual is not None:
        result += tl.load(residual + n, mask=n < N).to(tl.float32)
    tl.store(out + n, result, mask=n < N)


def fits(weight: Packed) -> bool:
    """Whether every row is a whole number of 16-byte spans."""
    return weight.codes.shape[-1] % 16 == 0 and weight.codes.data_ptr() % 16 == 0


def tiling(card: Card, rows: int, spans: int) -> tuple[int, int, int]:
    """Rows for a program, its threads, and the chunks that it loads before the wait."""
    threads = clamp(power_of_two(spans), 32, 128 if spans <= 256 else 256)
    return 8 if card.compiles else 32, threads, min(blocks(spans, threads), 2)


def packed_gemv(
    card: Card,
    x: Tensor,
    weight: Packed,
    *,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    act: Act | None = None,
    add: Add | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows, width = weight.shape
    outputs = rows // 2 if act is not None and act.gated else rows
    tile_rows, threads, held = tiling(card, rows, weight.codes.shape[-1] // 16)
    out = x.new_empty(1, outputs, dtype=dtype)
    residual, factor = add or Add()
    card.launch(
        _packed_gemv,
        (blocks(rows, tile_rows),),
        *(x, out, bias, residual, float(factor)),
        *weight_arguments(weight),
        *norm_arguments(norm),
        N=outputs,
        K=width,
        **act_options(act),
        ROWS=tile_rows,
        THREADS=threads,
        HELD=held,
        num_warps=threads // 32,
    )
    return out
