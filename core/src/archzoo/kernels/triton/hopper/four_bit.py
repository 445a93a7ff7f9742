"""A step of the GEMM over 4-bit weights, which are dequantised from shared memory to registers.

The K axis is permuted as in `matmul/dequant_4bit.py`, in spans of 64 columns. The four threads that
share a row each load the scales of one span, and pass them round by shuffles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from archzoo.kernels.specs import Packed, cdiv
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu
from archzoo.kernels.triton.hopper import pipeline
from archzoo.kernels.triton.matmul import dequant_4bit
from archzoo.kernels.triton.matmul.dequant_4bit import permute_inputs

SPAN = gl.constexpr(64)


def takes(weight: Packed, dtype: torch.dtype) -> bool:
    if weight.kind == "mxfp4":
        fits = dtype == torch.bfloat16 and weight.shape[-1] % SPAN.value == 0
    else:
        fits = (
            weight.scales.dtype == dtype and dtype.itemsize == 2 and weight.group % SPAN.value == 0
        )
    parts = [part for part in (weight.scales, weight.zeros) if part is not None]
    dense = all(part.is_contiguous() and part.data_ptr() % 2 == 0 for part in parts)
    return weight.bits == 4 and fits and dense and pipeline.takes(weight.codes)


@gluon.constexpr_function
def _layout(rows: int, per_thread: int) -> Any:
    """For [rows, 4 * per_thread], with the MMA's rows, and adjacent columns in a thread."""
    registers = [[0, 1], [8, 0]] if per_thread == 2 else [[8, 0]]
    lanes = [[0, per_thread], [0, 2 * per_thread], [1, 0], [2, 0], [4, 0]]
    warps = [[first, 0] for first in (16, 32, 64) if first < rows]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, 4 * per_thread])


@gluon.jit
def load_scales(
    tables: gl.tuple, rows: gl.tuple, k: gl.tensor, BLOCK_N: gl.constexpr, SIZES: gl.constexpr
) -> Any:
    """As stored, for four spans from column `k`. `rows` is the first row, and how many exist."""
    K: gl.constexpr = SIZES[0]
    GROUP: gl.constexpr = SIZES[1]
    LAYOUT: gl.constexpr = _layout(BLOCK_N, 1)
    scales, zeros = tables
    row = rows[0] + gl.minimum(gl.arange(0, BLOCK_N, gl.SliceLayout(1, LAYOUT)), rows[1] - 1)
    column = gl.minimum(k + SPAN * gl.arange(0, 4, gl.SliceLayout(0, LAYOUT)), K - 1)[None, :]
    if scales.dtype.element_ty == gl.uint8:  # a span has two groups
        both = scales.to(gl.pointer_type(gl.uint16))
        stored = (gl.load(both + row[:, None].to(gl.int64) * (K // SPAN) + column // SPAN),)
    else:
        at = row[:, None].to(gl.int64) * (K // GROUP) + column // GROUP
        stored = (gl.load(scales + at),)
        if zeros is not None:
            stored += (gl.load(zeros + at),)
    return stored


@gluon.jit
def _factors(stored: gl.tuple, DTYPE: gl.constexpr) -> gl.tensor:
    """Two 16-bit floats in a word: a span's two MXFP4 scales, or its scale and its bias."""
    if stored[0].dtype == gl.uint16:
        both = stored[0].to(gl.int32)
        low, high = dequant_4bit.mxfp4_scale(both & 255), dequant_4bit.mxfp4_scale(both >> 8)
    else:
        zero = (
            stored[1].to(gl.float32)
            if len(stored) == 2
            else gl.full_like(stored[0], 8).to(gl.float32)
        )
        low, high = dequant_4bit.bits_of(stored[0]), dequant_4bit.int4_bias(zero, DTYPE)
    return low | high << 16


@gluon.jit
def _per_word(x: gl.tensor) -> gl.tensor:
    doubled = gl.reshape(gl.join(x, x), (x.shape[0], 8))
    return gl.convert_layout(doubled, _layout(x.shape[0], 2), assert_trivial=True)


@gluon.jit
def _pair(factors: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """One half of each word, twice."""
    PRMT: gl.constexpr = "prmt.b32 $0, $1, $1, $2;"
    return _per_word(
        gl.inline_asm_elementwise(PRMT, "=r,r,r", [factors, selector], gl.int32, True, 1)
    )


@gluon.jit
def multiply(
    sums: gl.tuple,
    codes: gl.tuple,
    x: gl.shared_memory_descriptor,
    stored: gl.tuple,
    SPANS: gl.constexpr,
) -> Any:
    """Add a stage's first spans to `sums`. One is dequantised while the last is multiplied."""
    BLOCK_N: gl.constexpr = sums[0].shape[0]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c03, -1;"
    MXFP4: gl.constexpr = stored[0][0].dtype == gl.uint16
    WGMMA: gl.constexpr = sums[0].type.layout.version[0] == 3
    thread = gl.arange(0, 4, gl.SliceLayout(0, _layout(BLOCK_N, 1)))[None, :]
    pending, factors = (), ()
    for half in gl.static_range(len(sums)):
        pending += (warpgroup_mma_init(sums[half]) if WGMMA else sums[half],)
        factors += (_factors(stored[half], x.dtype),)
    for span in gl.static_range(SPANS):
        right, issued = x.slice(span * SPAN, SPAN, dim=1).permute((1, 0)), ()
        if not WGMMA:
            right = right.load(gl.DotOperandLayout(1, sums[0].type.layout, 2))
        for half in gl.static_range(len(sums)):
            words = codes[half].slice(span * 8, 8, dim=1).load(_layout(BLOCK_N, 2))
            own = gl.inline_asm_elementwise(
                SHUFFLE, "=r,r,r", [factors[half], span], gl.int32, False, 1
            )
            if MXFP4:
                scale, bias = _pair(own, 0x1010 + thread // 2 * 0x2222), None
            else:
                scale, bias = _pair(own, 0x1010), _pair(own, 0x3232)
            w = dequant_4bit.as_tile(dequant_4bit.unpack_words(words, scale, bias, x.dtype))
            left = gl.convert_layout(w, OPERAND, assert_trivial=True)
            if WGMMA:
                issued += (warpgroup_mma(left, right, pending[half], is_async=True),)
            else:
                issued += (mma_v2(left, right, pending[half]),)
        pending = issued
    done = ()
    for half in gl.static_range(len(sums)):
        done += (warpgroup_mma_wait(0, (pending[half],)) if WGMMA else pending[half],)
    return done


@triton.jit(do_not_specialize=["count"])
def _permute(x: tl.tensor, out: tl.tensor, count: tl.tensor, PDL: tl.constexpr) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    span = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None]
    at = span * SPAN + tl.arange(0, SPAN)[None, :]
    tl.store(out + at, permute_inputs(tl.load(x + at, span < count)), span < count)


def permuted(gpu: Gpu, x: Tensor) -> Tensor:
    out, spans = torch.empty_like(x), x.numel() // SPAN.value
    gpu.launch(_permute, (cdiv(spans, 16),), x, out, spans)
    return out
