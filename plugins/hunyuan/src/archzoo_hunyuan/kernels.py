"""RoPE on the first heads of each row, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import launch
from archzoo.layers.triton import pdl_sync

BLOCK = 512


def rotate(x: Tensor, table: Tensor, heads: int) -> Tensor:
    out, (rows, width) = torch.empty_like(x), x.shape
    sizes = {"WIDTH": width, "ROTATED": heads, "HALF": table.shape[1] // 2, "BLOCK": BLOCK}
    launch(_rotate, (rows, triton.cdiv(width // 2, BLOCK)), x, table, out, **sizes)
    return out


@triton.jit
def _rotate(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK` pairs of one row. The other heads turn by an angle of zero."""
    pdl_sync(PDL)
    row, pair = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    head, d, inside = pair // HALF, pair % HALF, pair < WIDTH // 2
    cos = tl.load(table + row * 2 * HALF + d, head < ROTATED, 1.0)
    sin = tl.load(table + row * 2 * HALF + HALF + d, head < ROTATED, 0.0)
    at = row * WIDTH + head * 2 * HALF + d
    a, b = tl.load(x + at, inside).to(tl.float32), tl.load(x + at + HALF, inside).to(tl.float32)
    tl.store(out + at, a * cos - b * sin, inside)
    tl.store(out + at + HALF, b * cos + a * sin, inside)
