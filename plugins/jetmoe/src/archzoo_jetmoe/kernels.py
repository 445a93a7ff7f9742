"""A routed projection, which reads only the matrices of the experts that were chosen."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import launch
from archzoo.layers.triton import pdl_sync

BLOCK_M = 64
"""For any number of rows, so that a row's result does not depend on the batch."""


@triton.jit(do_not_specialize=["pairs"])
def _routed_linear(
    x: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    SHARING: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one expert's share of a tile of (token, choice) pairs, and some outputs."""
    pdl_sync(PDL)
    at, expert = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(2)
    pair = at.to(tl.int64) if order is None else tl.load(order + at, mask=at < pairs, other=0)
    own = tl.load(ids + pair, mask=at < pairs, other=-1).to(tl.int32) == expert
    if tl.sum(own.to(tl.int32)) == 0:
        return
    n, k = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    x += (pair // SHARING)[:, None] * K + k
    weight += (expert.to(tl.int64) * N + tl.minimum(n, N - 1))[:, None] * K + k
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(x + start, mask=own[:, None] & (start + k < K), other=0.0)
        w = tl.load(weight + start, mask=start + k < K, other=0.0)
        y = tl.dot(a, tl.trans(w), y, input_precision="ieee" if a.dtype == tl.float32 else None)
    tl.store(out + pair[:, None] * N + n[None, :], y, mask=own[:, None] & (n[None, :] < N))


def routed_linear(x: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
    """More pairs than one tile are sorted by expert, so that most tiles have only one."""
    (experts, outputs, inputs), pairs = weight.shape, ids.numel()
    out, few = x.new_empty(len(x), ids.shape[1] * outputs), pairs <= BLOCK_M
    block_n = 32 if few or x.itemsize > 2 else 128
    launch(
        _routed_linear,
        (triton.cdiv(pairs, BLOCK_M), triton.cdiv(outputs, block_n), experts),
        *(x, ids, None if few else ids.flatten().argsort(), weight, out, pairs),
        SHARING=pairs * inputs // x.numel(),
        N=outputs,
        K=inputs,
        BLOCK_M=BLOCK_M,
        BLOCK_N=block_n,
        BLOCK_K=128 // x.itemsize,
        num_stages=4,
    )
    return out
