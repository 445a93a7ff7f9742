"""A tile of 4-bit weights, unpacked in the registers where the tensor cores want it.

There, four threads take turns along a row, two columns each. A thread should read whole words
instead, so the columns of each stretch are dealt out in another order, and the inputs' alike.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.triton.common import load_upto
from archzoo.kernels.triton.matmul.dequant import e2m1, scale_value

SUNK = tl.constexpr(32)
"""MXFP4 in bfloat16 comes out 2^SUNK times too small, which leaves room for scales up to that."""

# A multiplication makes two copies of two codes: one gives the signs, and one the other bits.
_PAIRS = tl.constexpr(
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
    """Two codes go into the low bits of two `magic` numbers; then off come those and the zero."""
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
def _doubled(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def load_groups(
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Any:
    """The scale and the zero of each 32 columns from `start`."""
    column = tl.minimum(start + 32 * tl.arange(0, CHUNK // 32), K - 1)[None, :]
    at = row[:, None] * (K // GROUP) + column // GROUP
    scale = tl.load(scales + at)
    return scale, scale if zeros is None else tl.load(zeros + at)


@triton.jit
def _each_word(groups: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    COUNT: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], (ROWS, COUNT, 4)), (ROWS, 4 * COUNT))


@triton.jit
def _dealt(tile: tl.tensor) -> tl.tensor:
    """From [rows, words, 4, 2] to [rows, columns]. A stretch is 128 bytes of the tile's dtype."""
    ROWS: tl.constexpr = tile.shape[0]
    WORDS: tl.constexpr = tile.shape[1]
    OWN: tl.constexpr = min(WORDS // 4, 32 // tile.dtype.primitive_bitwidth)
    tile = tl.reshape(tile, (ROWS, WORDS // (4 * OWN), 4, 4 * OWN, 2))
    return tl.reshape(tl.permute(tile, (0, 1, 3, 2, 4)), (ROWS, 8 * WORDS))


@triton.jit
def dealt_inputs(x: tl.tensor) -> tl.tensor:
    halves = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 2, 4))
    return _dealt(tl.permute(halves, (0, 1, 3, 2)))


@triton.jit
def dealt_weights(
    codes: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    groups: tl.tuple,
    K: tl.constexpr,
    WHOLE: tl.constexpr,
    ZEROS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The columns from `start` that `groups` cover."""
    scale, zero = groups
    WORDS: tl.constexpr = 4 * scale.shape[1]
    k = tl.multiple_of(start // 8, WORDS) + tl.arange(0, WORDS)[None, :]
    pointers = codes.to(tl.pointer_type(tl.int32)) + row[:, None] * (K // 8) + k
    words = load_upto(pointers, k, K // 8, 1 if WHOLE else K + 1)
    values, pairs = (), None
    if scale.dtype == DTYPE and DTYPE.primitive_bitwidth == 16:
        BRAIN: tl.constexpr = tl.bfloat16 == DTYPE
        middle = zero.to(tl.float32) if ZEROS else tl.full(scale.shape, 8.0, tl.float32)
        bottom = _doubled((-(128.0 if BRAIN else 1024.0) - middle).to(DTYPE))
        inputs = [words, _each_word(bottom), _each_word(_doubled(scale))]
        CODE: tl.constexpr = _BF16_PAIRS if BRAIN else _FP16_PAIRS
        pairs = tl.inline_asm_elementwise(
            CODE, "=r,=r,=r,=r,r,r,r", inputs, (tl.int32,) * 4, is_pure=True, pack=1
        )
    elif scale.dtype == tl.uint8 and tl.bfloat16 == DTYPE:
        twice = _each_word(tl.minimum(scale.to(tl.int32) + (126 - SUNK), 255) * 0x00800080)
        pairs = tl.inline_asm_elementwise(
            _PAIRS, "=r,=r,=r,=r,r,r", [words, twice], (tl.int32,) * 4, is_pure=True, pack=1
        )
    if pairs is not None:
        for j in tl.static_range(8):
            values += ((pairs[j % 4] >> j // 4 * 16).to(tl.int16).to(DTYPE, bitcast=True),)
    else:
        factor = _each_word(scale_value(scale))
        bottom = 8388608.0 + (_each_word(zero.to(tl.float32)) if ZEROS else 8.0)
        for j in tl.static_range(8):
            code = (words >> 4 * j) & 15
            if scale.dtype == tl.uint8:
                value = e2m1(code)
            else:  # written into the low bits of 2^23, which is much quicker than a conversion
                value = (code | 0x4B000000).to(tl.float32, bitcast=True) - bottom
            values += ((value * factor).to(DTYPE),)
    low = tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))  # type: ignore[misc]
    high = tl.join(tl.join(values[4], values[6]), tl.join(values[5], values[7]))  # type: ignore[misc]
    return _dealt(tl.reshape(tl.join(low, high), (row.shape[0], WORDS, 4, 2)))
