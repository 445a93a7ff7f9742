"""Reading quantised weights: a tile for the tensor cores, or whole rows back to 16 bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Packed, Weight, cdiv
from archzoo.kernels.triton.common import load_upto, signal, wait
from archzoo.kernels.triton.gpu import Gpu


@triton.jit
def scale_value(scale: tl.tensor) -> tl.tensor:
    """A scale in fp32. A byte is E8M0: a float's exponent field, where 0 stands for 2^-127."""
    if scale.dtype == tl.uint8:
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def load_codes(
    codes: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """[rows, CHUNK] from column `start`, as stored but for 4-bit codes, which become fp32.

    Unless the chunk is `WHOLE`, columns from `K` on are zero.
    """
    PER: tl.constexpr = 2 if codes.dtype.element_ty == tl.uint8 else 1
    k = tl.multiple_of(start // PER, CHUNK // PER) + tl.arange(0, CHUNK // PER)[None, :]
    w = load_upto(codes + row[:, None] * (K // PER) + k, k, K // PER, 1 if WHOLE else K + 1)
    if PER == 2:
        # Written into the low bits of 2^23, which is much quicker than a conversion.
        bits = tl.interleave(w & 15, w >> 4).to(tl.int32) | 0x4B000000
        w = bits.to(tl.float32, bitcast=True) - 8388608.0
    return w


@triton.jit
def centered(w: tl.tensor, codes: tl.tensor, zeros: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Codes in fp32, less the zeros of the groups `at`."""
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
    """Codes below 16 in fp32. Laid into a float16, a code is 2^-14 times its value."""
    bits = (codes.to(tl.int32) & 7) << 9 | (codes.to(tl.int32) & 8) << 12
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def dequantised(
    w: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, at: tl.tensor
) -> tl.tensor:
    """What `load_codes` gave, as values in fp32. `at` is each code's group."""
    w = e2m1(w) if scales.dtype.element_ty == tl.uint8 else centered(w, codes, zeros, at)
    return w * scale_value(tl.load(scales + at))


@triton.jit
def _unpack(
    ids: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    signal(HOPPER)
    wait(HOPPER)
    line, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * 2048
    row = (line if ids is None else tl.load(ids + line).to(tl.int64)) + tl.zeros((1,), tl.int64)
    k = start + tl.arange(0, 2048)[None, :]
    at = row[:, None] * (K // GROUP) + tl.minimum(k // GROUP, K // GROUP - 1)
    w = load_codes(weight, row, start, K, 2048, K % 2048 == 0)
    tl.store(out + line * K + k, dequantised(w, weight, scales, zeros, at) * factor, mask=k < K)


def unpack(
    gpu: Gpu, weight: Packed, dtype: torch.dtype, ids: Tensor | None = None, factor: float = 1.0
) -> Tensor:
    """The matrix with its columns as stored, or its rows `ids`, times `factor`."""
    rows, width = weight.shape
    out = weight.codes.new_empty(rows if ids is None else len(ids), width, dtype=dtype)
    grid = len(out), cdiv(width, 2048)
    gpu.launch(_unpack, grid, ids, out, float(factor), *weight_arguments(weight), K=width)
    return out


def weight_arguments(weight: Weight) -> tuple[Any, ...]:
    """A kernel's `weight`, `scales`, `zeros` and `GROUP`."""
    if isinstance(weight, Packed):
        return weight.codes, weight.scales, weight.zeros, weight.group
    return weight, None, None, weight.shape[-1]


def longest_chunk(weight: Weight, wanted: int) -> int:
    """The longest chunk of columns that lies within one group."""
    if isinstance(weight, Tensor) or weight.scales.shape[-1] == 1:
        return wanted
    return min(wanted, weight.group)
