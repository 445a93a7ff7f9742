"""The row before each row, in Triton. A program walks some channels of one sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch
from archzoo.layers.triton import load_sequence, load_state, store_state

BLOCK = 128


def previous_rows(x: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
    x = x.contiguous()
    out, width = torch.zeros_like(x), x.shape[1]
    grid = triton.cdiv(width, BLOCK), len(batch.states_in)
    _shift[grid](x, pool, out, batch.indices, width, BLOCK)
    return out


@triton.jit
def _shift(
    xs: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    indices: tl.tuple,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, end, source, target = load_sequence(indices, sequence)
    inside = (channel < C) & (row < end)
    state = load_state(pool + channel, source, C, inside)
    while row < end:
        tl.store(out + row * C + channel, state, inside)
        state = tl.load(xs + row * C + channel, inside, 0.0).to(tl.float32)
        row += 1
    store_state(pool + channel, target, C, state, inside)
