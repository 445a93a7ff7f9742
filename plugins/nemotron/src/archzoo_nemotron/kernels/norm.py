"""RMSNorm of each group of columns."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import launch
from archzoo.layers.triton import pdl_trigger, pdl_wait


@triton.jit
def _grouped_rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program normalises one group of one row."""
    pdl_trigger(PDL)
    k = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + k
    gain = tl.load(weight + tl.program_id(0) % GROUPS * SIZE + k, mask=k < SIZE).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(x + at, mask=k < SIZE, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(out + at, values * rstd * gain, mask=k < SIZE)


def grouped_rms_norm(x: Tensor, weight: Tensor, size: int, eps: float) -> Tensor:
    out, block = x.new_empty(x.shape), triton.next_power_of_2(size)
    launch(
        _grouped_rms_norm,
        (x.numel() // size,),
        *(x.contiguous(), weight, out, float(eps)),
        GROUPS=len(weight) // size,
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return out
