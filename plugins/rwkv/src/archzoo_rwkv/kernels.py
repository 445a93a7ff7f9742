"""WKV in Triton. A program holds some channels' states, and walks one sequence's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch

BLOCK = 128


def wkv(
    k: Tensor, v: Tensor, r: Tensor, decay: Tensor, first: Tensor, pool: Tensor, batch: StateBatch
) -> Tensor:
    inputs = [tensor.contiguous() for tensor in (k, v, r)]
    out, indices = (
        torch.empty_like(inputs[0]),
        (batch.row_starts, batch.states_in, batch.states_out),
    )
    grid = triton.cdiv(len(decay), BLOCK), len(batch.states_in)
    _wkv[grid](*inputs, decay, first, pool, out, *indices, len(decay), BLOCK)
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _wkv(
    ks: tl.tensor,
    vs: tl.tensor,
    rs: tl.tensor,
    decays: tl.tensor,
    firsts: tl.tensor,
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
    old_at, resumes = pool + (source.to(tl.int64) * C + channel) * 3, inside & (source >= 0)
    total, weight = tl.load(old_at, resumes, 0.0), tl.load(old_at + 1, resumes, 0.0)
    exponent = tl.where(weight == 0, -1e38, tl.load(old_at + 2, resumes, 0.0))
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
    tl.debug_barrier()  # the target may be the source
    new_at, keeps = pool + (target.to(tl.int64) * C + channel) * 3, inside & (target >= 0)
    tl.store(new_at, total, keeps)
    tl.store(new_at + 1, weight, keeps)
    tl.store(new_at + 2, exponent, keeps)
