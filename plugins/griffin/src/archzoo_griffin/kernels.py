"""The RG-LRU in Triton. A program holds some channels' states, and walks one sequence's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch
from archzoo.layers.triton import load_sequence, load_state, store_state

BLOCK = 128


def rglru(
    x: Tensor, i: Tensor, r: Tensor, first: Tensor, rates: Tensor, pool: Tensor, batch: StateBatch
) -> Tensor:
    inputs = [tensor.contiguous() for tensor in (x, i, r, first)]
    out = torch.empty_like(inputs[0])
    grid = triton.cdiv(len(rates), BLOCK), len(batch.states_in)
    _rglru[grid](*inputs, rates, pool, out, batch.indices, len(rates), BLOCK)
    return out


@triton.jit
def _rglru(
    xs: tl.tensor,
    input_gates: tl.tensor,
    decay_gates: tl.tensor,
    firsts: tl.tensor,
    rates: tl.tensor,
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
    rate = tl.load(rates + channel, inside, 0.0)
    while row < end:
        place = row * C + channel
        x = tl.load(xs + place, inside, 0.0).to(tl.float32)
        i = tl.sigmoid(tl.load(input_gates + place, inside, 0.0).to(tl.float32))
        r = tl.sigmoid(tl.load(decay_gates + place, inside, 0.0).to(tl.float32))
        kept = tl.exp(-8 * r * rate)
        share = tl.where(tl.load(firsts + row) > 0, 1.0, tl.sqrt(tl.maximum(1 - kept * kept, 0.0)))
        state = kept * state + i * x * share
        tl.store(out + place, state, inside)
        row += 1
    store_state(pool + channel, target, C, state, inside)
