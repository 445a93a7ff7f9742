"""A tile of MXFP4 weights, unpacked for the tensor cores."""

import triton
import triton.language as tl

from archzoo.kernels.triton.packed import e2m1, scale_value

_PAIRS = tl.constexpr(
    """{
    .reg .b32 low, high, p<4>, lift;
    and.b32 low, $4, 0x0F0F0F0F;
    shr.b32 high, $4, 4;
    and.b32 high, high, 0x0F0F0F0F;
    prmt.b32 p0, low, high, 0x8480;
    prmt.b32 p1, low, high, 0x8581;
    prmt.b32 p2, low, high, 0x8682;
    prmt.b32 p3, low, high, 0x8783;
    """
    + "".join(f"mul.lo.u32 p{i}, p{i}, 0x1040; and.b32 ${i}, p{i}, 0x81C081C0; " for i in range(4))
    + "}"
)


@triton.jit
def load_exponents(
    scales: tl.tensor, row: tl.tensor, start: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    group = start // 32 + tl.arange(0, CHUNK // 32)[None, :]
    return tl.load(scales + row[:, None] * (K // 32) + group, mask=group < K // 32, other=127)


@triton.jit
def microscaled(codes: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = codes.shape[0]
    GROUPS: tl.constexpr = exponents.shape[1]
    w = e2m1(tl.interleave(codes & 15, codes >> 4))
    w = tl.reshape(w, (ROWS, GROUPS, 32)) * scale_value(exponents)[:, :, None]
    return tl.reshape(w, (ROWS, GROUPS * 32)).to(DTYPE)
