"""Device functions for a head's part of a slot: its state, and the tokens that are pending.

Decoding a large batch is bound by reading and writing the states. So a step that keeps its slot
stores only its token, and every step adds the pending tokens to the state that it has read. The
state is written once they fill their room, or when it moves to another slot. Its bits are those of
writing it every time.

The state, [P, N], comes first. Each of its rows then has the count of pending tokens, so that no
program reads a count that another writes. Last come the tokens' `step * x`, [PENDING, P], their b,
[PENDING, N], and their decays.

`at` points to these. `p` is a column, with the rows of the state that the program holds, and `n` is
a row. The programs of a head follow each other on the grid's first axis.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo_nemotron import mamba2

PENDING = tl.constexpr(mamba2.PENDING)


@triton.jit
def _token(
    at: tl.tensor, index: tl.tensor, p: tl.tensor, n: tl.tensor, P: tl.constexpr, N: tl.constexpr
) -> Any:
    at += P * N + P
    return at + index * P + p, at + PENDING * P + index * N + n, at + PENDING * (P + N) + index


@triton.jit
def load(
    at: tl.tensor, exists: tl.tensor, p: tl.tensor, n: tl.tensor, P: tl.constexpr, N: tl.constexpr
) -> Any:
    """The stored state, the count of pending tokens, and those tokens for `replay`."""
    state = tl.load(at + p * N + n, mask=exists & (p < P) & (n < N), other=0.0)
    count = tl.load(at + P * N + tl.program_id(0) * p.shape[0], mask=exists, other=0.0).to(tl.int32)
    tokens = ()
    for i in tl.static_range(PENDING):
        x_at, b_at, decay_at = _token(at, i, p, n, P, N)
        x = tl.load(x_at, mask=(i < count) & (p < P), other=0.0)
        b = tl.load(b_at, mask=(i < count) & (n < N), other=0.0)
        tokens += ((x, b, tl.load(decay_at, mask=i < count, other=1.0)),)
    return state, count, tokens


@triton.jit
def replay(state: tl.tensor, tokens: tl.tuple) -> tl.tensor:
    """The state after these tokens, each of which is `step * x`, b and the decay."""
    for i in tl.static_range(len(tokens)):
        x, b, decay = tokens[i]
        state = state * decay + x * b
    return state


@triton.jit
def append(
    at: tl.tensor,
    count: tl.tensor,
    token: tl.tuple,
    p: tl.tensor,
    n: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """A head's programs all store the same b and decay, in a place that none of them has read."""
    x_at, b_at, decay_at = _token(at, count, p, n, P, N)
    tl.debug_barrier()
    tl.store(x_at, token[0], mask=p < P)
    tl.store(b_at, token[1], mask=n < N)
    tl.store(decay_at, token[2])
    tl.store(at + P * N + p, count + 1, mask=p < P)


@triton.jit
def store(
    at: tl.tensor,
    state: tl.tensor,
    is_new: tl.tensor,
    p: tl.tensor,
    n: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The state, with no token pending. A new slot keeps nothing of what it held before."""
    tl.debug_barrier()
    tl.store(at + p * N + n, state, mask=(p < P) & (n < N))
    tl.store(at + P * N + p, 0.0, mask=p < P)
    if is_new & (tl.program_id(0) == 0):
        for first in range(P * N + P, WIDTH, n.shape[1]):
            tl.store(at + first + n, 0.0, mask=first + n < WIDTH)
