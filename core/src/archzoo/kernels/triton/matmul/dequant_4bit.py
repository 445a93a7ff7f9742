"""Dequantising a tile of 4-bit weights straight into the MMA's register layout.

In that layout, four threads alternate along a row with two columns each. So that each thread reads
whole words instead, the K axis is permuted, in the weights and the activations alike.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.triton.common import load_upto
from archzoo.kernels.triton.matmul.dequant import e2m1, scale_value

MXFP4_SHIFT = tl.constexpr(32)
"""E2M1 in bfloat16 comes out 2^32 times too small, so that scales up to 2^32 do not overflow."""

# A multiplication makes two copies of two codes: one gives the signs, and one the other bits.
_MXFP4_PAIRS = tl.constexpr(
    "{ .reg .b32 high, p, zero; shr.b32 high, $4, 8; mov.b32 zero, 0x80008000;"
    + "".join(
        f"and.b32 p, {'high' if i > 1 else '$4'}, {0x000F000F << i % 2 * 4};"
        f"mul.lo.u32 p, p, {0x1040 >> i % 2 * 4}; and.b32 p, p, 0x81C081C0;"
        f"fma.rn.bf16x2 ${i}, p, $5, zero;"
        for i in range(4)
    )
    + "}"
)


def _integer_pairs(kind: str, magic: int, one: int) -> Any:
    """PTX that ORs two codes into two `magic` floats, then subtracts the bias and scales."""
    pairs = "".join(
        f"shr.b32 p, $4, {4 * i}; lop3.b32 p, p, 0x000F000F, {magic * 0x10001}, 0xEA;"
        f"fma.rn.{kind} p, p, one, $5; fma.rn.{kind} ${i}, p, $6, zero;"
        for i in range(4)
    )
    constants = f"mov.b32 one, {one * 0x10001}; mov.b32 zero, 0x80008000;"
    return tl.constexpr(f"{{ .reg .b32 p, one, zero; {constants} {pairs} }}")


_BF16_PAIRS = _integer_pairs("bf16x2", 0x4300, 0x3F80)  # 128
_FP16_PAIRS = _integer_pairs("f16x2", 0x6400, 0x3C00)  # 1024


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def int4_bias(zero_point: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The bits of what `unpack_words` adds to a code."""
    return bits_of((-(128.0 if tl.bfloat16 == DTYPE else 1024.0) - zero_point).to(DTYPE))


@triton.jit
def mxfp4_scale(byte: tl.tensor) -> tl.tensor:
    """The bits of what `unpack_words` multiplies a code by."""
    return tl.minimum(byte.to(tl.int32) + (126 - MXFP4_SHIFT), 255) * 0x80


@triton.jit
def unpack_words(words: tl.tensor, scale: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """Each word's eight values. `scale` and `bias` hold a 16-bit float twice; MXFP4 has no bias."""
    if bias is None:
        pairs = tl.inline_asm_elementwise(
            _MXFP4_PAIRS, "=r,=r,=r,=r,r,r", [words, scale], (tl.int32,) * 4, is_pure=True, pack=1
        )
    else:
        ASM: tl.constexpr = _BF16_PAIRS if tl.bfloat16 == DTYPE else _FP16_PAIRS
        pairs = tl.inline_asm_elementwise(
            ASM, "=r,=r,=r,=r,r,r,r", [words, bias, scale], (tl.int32,) * 4, is_pure=True, pack=1
        )
    values = ()
    for j in tl.static_range(8):
        values += ((pairs[j % 4] >> j // 4 * 16).to(tl.int16).to(DTYPE, bitcast=True),)
    return values


@triton.jit
def as_tile(values: tl.tuple) -> tl.tensor:
    """From eight values for each of [rows, words], to [rows, permuted columns]."""
    low = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))
    high = tl.join(tl.join(values[4], values[6]), tl.join(values[5], values[7]))
    return _permute(tl.reshape(tl.join(low, high), (low.shape[0], low.shape[1], 4, 2)))


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> Any:
    """The scale and the zero point of each 32 columns from `start`; for NVFP4, two scales."""
    column = tl.minimum(start + 32 * tl.arange(0, BLOCK_K // 32), K - 1)[None, :]
    if scales.dtype.element_ty == tl.int8:
        pairs = scales.to(tl.pointer_type(tl.int16)) + row[:, None] * (K // 32) + column // 32
        scale = tl.load(pairs)
        zero = scale
    else:
        at = row[:, None] * (K // GROUP) + column // GROUP
        scale = tl.load(scales + at)
        zero = scale if zeros is None else tl.load(zeros + at)
    return scale, zero


@triton.jit
def _per_word(groups: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    COUNT: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], (ROWS, COUNT, 4)), (ROWS, 4 * COUNT))


@triton.jit
def _permute(tile: tl.tensor) -> tl.tensor:
    """From [rows, words, 4, 2] to [rows, columns], permuted within each 128 bytes of a row."""
    ROWS: tl.constexpr = tile.shape[0]
    WORDS: tl.constexpr = tile.shape[1]
    PER_THREAD: tl.constexpr = min(WORDS // 4, 32 // tile.dtype.primitive_bitwidth)
    tile = tl.reshape(tile, (ROWS, WORDS // (4 * PER_THREAD), 4, 4 * PER_THREAD, 2))
    return tl.reshape(tl.permute(tile, (0, 1, 3, 2, 4)), (ROWS, 8 * WORDS))


@triton.jit
def permute_inputs(x: tl.tensor) -> tl.tensor:
    halves = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 2, 4))
    return _permute(tl.permute(halves, (0, 1, 3, 2)))


@triton.jit
def load_permuted_weights(
    codes: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    groups: tl.tuple,
    K: tl.constexpr,
    EVEN_K: tl.constexpr,
    ZEROS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The columns from `start` that `groups` cover."""
    scale, zero = groups
    WORDS: tl.constexpr = 4 * scale.shape[1]
    k = tl.multiple_of(start // 8, WORDS) + tl.arange(0, WORDS)[None, :]
    pointers = codes.to(tl.pointer_type(tl.int32)) + row[:, None] * (K // 8) + k
    words = load_upto(pointers, k, K // 8, 1 if EVEN_K else K + 1)
    if scale.dtype == tl.int16:
        factor = scale_value((_per_word(scale) >> (k & 2) * 4).to(tl.int8))
        if tl.bfloat16 == DTYPE:  # which holds a scale, and its product with a code, exactly
            bits = (factor * 2.0 ** (126 - MXFP4_SHIFT)).to(tl.int32, bitcast=True) >> 16
            values = unpack_words(words, bits * 0x10001, None, DTYPE)
        else:
            values = ()
            for j in tl.static_range(8):
                values += ((e2m1((words >> 4 * j) & 15) * factor).to(DTYPE),)
    elif scale.dtype == DTYPE and DTYPE.primitive_bitwidth == 16:
        zero_point = zero.to(tl.float32) if ZEROS else tl.full(scale.shape, 8.0, tl.float32)
        bias = _per_word(int4_bias(zero_point, DTYPE) * 0x10001)
        values = unpack_words(words, _per_word(bits_of(scale) * 0x10001), bias, DTYPE)
    elif scale.dtype == tl.uint8 and tl.bfloat16 == DTYPE:
        values = unpack_words(words, _per_word(mxfp4_scale(scale) * 0x10001), None, DTYPE)
    else:
        values = ()
        factor = _per_word(scale_value(scale))
        bias = 8388608.0 + (_per_word(zero.to(tl.float32)) if ZEROS else 8.0)
        for j in tl.static_range(8):
            code = (words >> 4 * j) & 15
            if scale.dtype == tl.uint8:
                value = e2m1(code)
            else:  # written into the low bits of 2^23, which is much quicker than a conversion
                value = (code | 0x4B000000).to(tl.float32, bitcast=True) - bias
            values += ((value * factor).to(DTYPE),)
    return as_tile(values)
