"""Routing by sigmoid scores within the best groups of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.reference import routing
from archzoo.kernels.specs import Groups, Routing
from archzoo.kernels.triton.common import signal, wait
from archzoo.kernels.triton.gpu import Gpu, power_of_two

LEAST_TOTAL = tl.constexpr(routing.LEAST_TOTAL)
OUT = tl.constexpr(-(2**31))
"""Below every place in the order: taken already, or not to be had."""


@triton.jit
def _ordered(x: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Floats as integers in the same order, in which even a padding row's NaN has a place."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), OUT + 1), OUT)


@triton.jit
def _best(order: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(order == tl.max(order), index, 2**30))


@triton.jit
def _route_groups(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    G_BLOCK: tl.constexpr,
    M_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    signal(HOPPER)
    g, m, j = tl.arange(0, G_BLOCK), tl.arange(0, M_BLOCK)[None, :], tl.arange(0, K_BLOCK)
    e, real = g[:, None] * MEMBERS + m, (g[:, None] < GROUPS) & (m < MEMBERS)
    biases = tl.load(bias + e, mask=real, other=float("-inf"))
    wait(HOPPER)
    row = tl.program_id(0)
    line = logits + row * (GROUPS * MEMBERS)
    ranks = tl.sigmoid(tl.load(line + e, mask=real, other=0.0)) + biases
    if TOP_GROUPS < GROUPS:
        first = tl.max(ranks, 1)
        leader = tl.min(tl.where(ranks == first[:, None], m, M_BLOCK), 1)
        second = tl.max(tl.where(m == leader[:, None], float("-inf"), ranks), 1)
        own = _ordered(first + second, g < GROUPS)[:, None]
        rivals = tl.trans(own)
        ahead = (rivals > own) | ((rivals == own) & (g[None, :] < g[:, None]))
        real &= tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS
    order, chosen = _ordered(ranks, real), tl.zeros((K_BLOCK,), tl.int32)
    for i in tl.static_range(TOP_K):
        best = _best(order, e)
        chosen = tl.where(j == i, best, chosen)
        order = tl.where(e == best, OUT, order)
    kept = tl.sigmoid(tl.load(line + chosen, mask=j < TOP_K, other=float("-inf")))
    if NORMALIZE:
        kept /= tl.sum(kept) + LEAST_TOTAL
    tl.store(ids + row * TOP_K + j, chosen, mask=j < TOP_K)
    tl.store(weights + row * TOP_K + j, kept * scale, mask=j < TOP_K)


def route(gpu: Gpu, logits: Tensor, spec: Groups) -> Routing:
    (rows, experts), top_k = logits.shape, spec.top_k
    result = Routing(
        logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    )
    gpu.launch(
        _route_groups,
        (rows,),
        *(logits.contiguous(), spec.bias, *result, float(spec.scale)),
        GROUPS=spec.groups,
        MEMBERS=experts // spec.groups,
        TOP_GROUPS=spec.top_groups,
        TOP_K=top_k,
        G_BLOCK=power_of_two(spec.groups),
        M_BLOCK=power_of_two(experts // spec.groups),
        K_BLOCK=power_of_two(top_k),
        NORMALIZE=spec.normalize,
        num_warps=1,
    )
    return result
