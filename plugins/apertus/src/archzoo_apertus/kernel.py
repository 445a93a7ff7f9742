"""xIELU in one launch. It reads nothing on the host, so a CUDA graph can replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers.triton import softplus

BLOCK = 1024


def xielu(x: Tensor, alpha_p: Tensor, alpha_n: Tensor, beta: Tensor, eps: Tensor) -> Tensor:
    y = torch.empty_like(x)
    rows, width = x.shape
    _xielu[rows, triton.cdiv(width, BLOCK)](x, y, alpha_p, alpha_n, beta, eps, width, BLOCK)
    return y


@triton.jit  # type: ignore[untyped-decorator]
def _xielu(
    xs: tl.tensor,
    ys: tl.tensor,
    alpha_p: tl.tensor,
    alpha_n: tl.tensor,
    betas: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * block + tl.arange(0, block)
    places = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(xs + places, mask=columns < width, other=0.0).to(tl.float32)
    beta = tl.load(betas).to(tl.float32)
    above = softplus(tl.load(alpha_p).to(tl.float32)) * x * x
    slope = beta + softplus(tl.load(alpha_n).to(tl.float32))
    below = slope * (tl.exp(tl.minimum(x, tl.load(eps))) - 1 - x)
    tl.store(ys + places, tl.where(x > 0, above, below) + beta * x, mask=columns < width)
