"""The delta rule in Triton. A program holds some columns of a head's state, and walks its rows."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import StateBatch

BLOCK_V = 16


def delta_rule(
    qkv: Tensor,
    ba: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    strength: float,
    pool: Tensor,
    batch: StateBatch,
) -> Tensor:
    _, heads, key_size, value_size = pool.shape
    key_heads = (qkv.shape[1] - heads * value_size) // (2 * key_size)
    out = qkv.new_empty(len(qkv), heads * value_size)
    indices = batch.row_starts, batch.states_in, batch.states_out
    sizes = heads, key_heads, key_size, value_size, triton.next_power_of_2(key_size), BLOCK_V
    grid = triton.cdiv(value_size, BLOCK_V), heads, len(batch.states_in)
    _delta_rule[grid](
        qkv.contiguous(), ba.contiguous(), a_log, dt_bias, pool, out, *indices, strength, *sizes
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _unit(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(at, inside, 0.0).to(tl.float32)
    return x / tl.sqrt(tl.sum(x * x) + 1e-6)


@triton.jit  # type: ignore[untyped-decorator]
def _delta_rule(
    qkv: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    row_starts: tl.tensor,
    states_in: tl.tensor,
    states_out: tl.tensor,
    STRENGTH: tl.constexpr,
    H: tl.constexpr,
    KEY_H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2)
    row, end = tl.load(row_starts + sequence).to(tl.int64), tl.load(row_starts + sequence + 1)
    source, target = tl.load(states_in + sequence), tl.load(states_out + sequence)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    place = (head * K + i[:, None]) * V + j[None, :]
    inside = (i < K)[:, None] & (j < V)[None, :] & (row < end)
    state = tl.load(pool + source.to(tl.int64) * H * K * V + place, inside & (source >= 0), 0.0)
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    while row < end:
        at = qkv + row * (2 * KEY_H * K + H * V)
        q_at = at + head // (H // KEY_H) * K + i
        q, k = _unit(q_at, i < K), _unit(q_at + KEY_H * K, i < K)
        v = tl.load(at + 2 * KEY_H * K + head * V + j, j < V, 0.0).to(tl.float32)
        write = STRENGTH * tl.sigmoid(tl.load(ba + row * 2 * H + head).to(tl.float32))
        a = tl.load(ba + row * 2 * H + H + head).to(tl.float32) + bias
        state *= tl.exp(rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += k[:, None] * (write * (v - tl.sum(state * k[:, None], 0)))[None, :]
        y = tl.sum(state * q[:, None], 0) * K**-0.5
        tl.store(out + (row * H + head) * V + j, y, j < V)
        row += 1
    tl.debug_barrier()  # the target may be the source
    tl.store(pool + target.to(tl.int64) * H * K * V + place, state, inside & (target >= 0))
