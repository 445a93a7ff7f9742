"""Dequantising weights: a tile inside a matmul, or whole rows into memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Packed, Weight, cdiv
from archzoo.kernels.triton.common import load_upto, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    """A scale in fp32. A byte is E8M0: a float's exponent field, where 0 stands for 2^-127.

    A signed byte is E4M3, which older GPUs cannot convert. In a float16 it is 2^8 too small.
    """
    if scale.dtype == tl.int8:
        scale = (scale.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    if scale.dtype == tl.uint8:
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def load_codes(
    codes: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """Codes [rows, BLOCK_K] from column `start`. 4-bit codes become fp32; others stay as stored.

    Without `EVEN_K`, columns from `K` on are zero.
    """
    CODES_PER_BYTE: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    k = (
        tl.multiple_of(start // CODES_PER_BYTE, BLOCK_K // CODES_PER_BYTE)
        + tl.arange(0, BLOCK_K // CODES_PER_BYTE)[None, :]
    )
    w = load_upto(
        codes + row[:, None] * (K // CODES_PER_BYTE) + k,
        k,
        K // CODES_PER_BYTE,
        1 if EVEN_K else K + 1,
    )
    if CODES_PER_BYTE == 2:
        # Written into the low bits of 2^23, which is much quicker than a conversion.
        bits = tl.interleave(w & 15, w >> 4).to(tl.int32) | 0x4B000000
        w = bits.to(tl.float32, bitcast=True) - 8388608.0
    return w


@triton.jit
def subtract_zeros(w: tl.tensor, codes: tl.tensor, zeros: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Codes in fp32, minus the zero points of the groups `at`."""
    if w.dtype == tl.float8e4nv:
        w = w.to(tl.float16)
    w = w.to(tl.float32)
    if zeros is not None:
        w -= tl.load(zeros + at).to(tl.float32)
    elif codes.dtype.element_ty == tl.uint8:
        w -= 8
    return w


@triton.jit
def e2m1(codes: tl.tensor) -> tl.tensor:
    """Decode E2M1 (FP4) to fp32. With its bits placed in a float16, a value is 2^14 too small."""
    bits = (codes.to(tl.int32) & 7) << 9 | (codes.to(tl.int32) & 8) << 12
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def dequantise_tile(
    w: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
) -> tl.tensor:
    """What `load_codes` gave for `row`, as values in fp32. `at` is each code's group."""
    if scales.dtype.element_ty == tl.int8:
        w = e2m1(w) * tl.load(zeros + row)[:, None]
    elif scales.dtype.element_ty == tl.uint8:
        w = e2m1(w)
    else:
        w = subtract_zeros(w, codes, zeros, at)
    return w * scale_value(tl.load(scales + at))


@triton.jit
def _dequantise(
    ids: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    out_row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * 2048
    row = (out_row if ids is None else tl.load(ids + out_row).to(tl.int64)) + tl.zeros(
        (1,), tl.int64
    )
    k = start + tl.arange(0, 2048)[None, :]
    at = row[:, None] * (K // GROUP) + tl.minimum(k // GROUP, K // GROUP - 1)
    w = load_codes(weight, row, start, K, 2048, K % 2048 == 0)
    tl.store(
        out + out_row * K + k,
        dequantise_tile(w, weight, scales, zeros, row, at) * factor,
        mask=k < K,
    )


def dequantise(
    gpu: Gpu, weight: Packed, dtype: torch.dtype, ids: Tensor | None = None, factor: float = 1.0
) -> Tensor:
    """The matrix, or its rows `ids`, times `factor`. Act-order columns stay as stored."""
    rows, width = weight.shape
    out = weight.codes.new_empty(rows if ids is None else len(ids), width, dtype=dtype)
    grid = len(out), cdiv(width, 2048)
    gpu.launch(_dequantise, grid, ids, out, float(factor), *weight_arguments(weight), K=width)
    return out


def weight_arguments(weight: Weight) -> tuple[Any, ...]:
    """A kernel's `weight`, `scales`, `zeros` and `GROUP`.

    Kernels know NVFP4 by its scales, which are passed as int8. Its row scales go in `zeros`.
    """
    if isinstance(weight, Packed) and weight.kind == "nvfp4":
        return weight.codes, weight.scales.view(torch.int8), weight.row_scales, weight.group
    if isinstance(weight, Packed):
        return weight.codes, weight.scales, weight.zeros, weight.group
    return weight, None, None, weight.shape[-1]


def within_group(weight: Weight, wanted: int) -> int:
    """The largest `BLOCK_K` up to `wanted` that lies within one quantisation group."""
    if isinstance(weight, Tensor) or weight.scales.shape[-1] == 1:
        return wanted
    return min(wanted, weight.group)
