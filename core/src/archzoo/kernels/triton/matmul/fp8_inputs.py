"""Quantising a matmul's inputs to FP8, with a scale for each token and each group of the weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels import specs
from archzoo.kernels.specs import cdiv
from archzoo.kernels.triton.common import clip, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2

FP8_MAX, MIN_AMAX = tl.constexpr(specs.FP8_MAX), tl.constexpr(specs.MIN_AMAX)


@triton.jit(do_not_specialize=["count"])
def _quantise(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    group = tl.program_id(0).to(tl.int64) * BLOCK_G + tl.arange(0, BLOCK_G)
    k = tl.arange(0, BLOCK_K)[None, :]
    at, inside = group[:, None] * GROUP + k, (group[:, None] < count) & (k < GROUP)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(values), 1), MIN_AMAX)
    tl.store(scales + group, amax / FP8_MAX, group < count)
    scaled = values * tl.div_rn(tl.full(amax.shape, FP8_MAX, tl.float32), amax)[:, None]
    tl.store(codes + at, clip(scaled, FP8_MAX).to(tl.float8e4nv), inside)


def quantise(gpu: Gpu, x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Codes like `x`, and fp32 scales [rows, groups]."""
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    block_k = next_power_of_2(group)
    block_g = max(2048 // block_k, 1)
    gpu.launch(
        _quantise,
        (cdiv(scales.numel(), block_g),),
        *(x, codes, scales, scales.numel()),
        GROUP=group,
        BLOCK_G=block_g,
        BLOCK_K=block_k,
        num_warps=clamp(block_k // 1024, 4, 16),
    )
    return codes, scales
