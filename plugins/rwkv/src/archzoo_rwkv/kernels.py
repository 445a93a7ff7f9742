"""WKV in Triton. A program holds some channels' states, and walks one sequence's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch
from archzoo.layers.triton import load_sequence, load_state, store_state

BLOCK = 128


def wkv(
    k: Tensor, v: Tensor, r: Tensor, decay: Tensor, first: Tensor, pool: Tensor, batch: StateBatch
) -> Tensor:
    inputs = [tensor.contiguous() for tensor in (k, v, r)]
    out = torch.empty_like(inputs[0])
    grid = triton.cdiv(len(decay), BLOCK), len(batch.states_in)
    _wkv[grid](*inputs, decay, first, pool, out, batch.indices, len(decay), BLOCK)
    return out


@triton.jit
def _wkv(
    ks: tl.tensor,
    vs: tl.tensor,
    rs: tl.tensor,
    decays: tl.tensor,
    firsts: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    indices: tl.tuple,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, channel = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, end, source, target = load_sequence(indices, sequence)
    inside = (channel < C) & (row < end)
    at = pool + channel * 3
    total, weight = load_state(at, source, 3 * C, inside), load_state(at + 1, source, 3 * C, inside)
    exponent = tl.where(weight == 0, -1e38, load_state(at + 2, source, 3 * C, inside))
    decay = tl.exp(tl.load(decays + channel, inside, 0.0))
    first = tl.load(firsts + channel, inside, 0.0)
    while row < end:
        place = row * C + channel
        k = tl.load(ks + place, inside, 0.0).to(tl.float32)
        v = tl.load(vs + place, inside, 0.0).to(tl.float32)
        gate = tl.sigmoid(tl.load(rs + place, inside, 0.0).to(tl.float32))
        top = tl.maximum(exponent, k + first)
        old, new = tl.exp(exponent - top), tl.exp(k + first - top)
        tl.store(out + place, gate * (old * total + new * v) / (old * weight + new), inside)
        top = tl.maximum(exponent - decay, k)
        old, new = tl.exp(exponent - decay - top), tl.exp(k - top)
        total, weight, exponent = old * total + new * v, old * weight + new, top
        row += 1
    store_state(at, target, 3 * C, total, inside)
    store_state(at + 1, target, 3 * C, weight, inside)
    store_state(at + 2, target, 3 * C, exponent, inside)
