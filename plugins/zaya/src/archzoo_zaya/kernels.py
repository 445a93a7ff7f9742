"""The row before each row, in Triton. A program walks some channels of one sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch

BLOCK = 128


def previous_rows(x: Tensor, pool: Tensor, batch: StateBatch) -> Tensor:
    x = x.contiguous()
    out, width = torch.zeros_like(x), x.shape[1]
    grid = triton.cdiv(width, BLOCK), len(batch.states_in)
    _shift[grid](x, pool, out, batch.row_starts, batch.states_in, batch.states_out, width, BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _shift(
    xs: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, end = tl.load(row_starts + sequence).to(tl.int64), tl.load(row_starts + sequence + 1)
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    inside = (channel < C) & (row < end)
    state = tl.load(pool + source.to(tl.int64) * C + channel, inside & (source >= 0), 0.0)
    while row < end:
        tl.store(out + row * C + channel, state, inside)
        state = tl.load(xs + row * C + channel, inside, 0.0).to(tl.float32)
        row += 1
    tl.debug_barrier()  # the target may be the source
    tl.store(pool + target.to(tl.int64) * C + channel, state, inside & (target >= 0))
