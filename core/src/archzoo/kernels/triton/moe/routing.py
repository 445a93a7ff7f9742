"""MoE routing: softmax top-k, and DeepSeek-V3's grouped top-k over sigmoid scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.reference import routing
from archzoo.kernels.specs import Groups, Routing
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, next_power_of_2

NORM_EPS = tl.constexpr(routing.NORM_EPS)
EXCLUDED = tl.constexpr(-(2**31))
"""Below every sort key: an expert that is already chosen, or masked."""


@triton.jit
def _sort_keys(x: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Floats as integers in the same order, so that even a padding row's NaN picks real experts."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(live, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), EXCLUDED + 1), EXCLUDED)


@triton.jit
def _top_k(
    keys: tl.tensor, ids: tl.tensor, NO_ID: tl.constexpr, TOP_K: tl.constexpr, K_BLOCK: tl.constexpr
) -> tl.tensor:
    """The `ids` of the largest `keys`. A tie goes to the lower id; `NO_ID` is above all ids."""
    j, chosen = tl.arange(0, K_BLOCK), tl.zeros((K_BLOCK,), tl.int32)
    for i in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), ids, NO_ID))
        chosen = tl.where(j == i, best, chosen)
        keys = tl.where(ids == best, EXCLUDED, keys)
    return chosen


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row, e, j = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, K_BLOCK)
    row_logits = logits + row * EXPERTS
    x = tl.load(row_logits + e, mask=e < EXPERTS, other=float("-inf"))
    chosen = _top_k(_sort_keys(x, e < EXPERTS), e, BLOCK, TOP_K, K_BLOCK)
    top = tl.max(x)
    kept = tl.exp(tl.load(row_logits + chosen, mask=j < TOP_K, other=float("-inf")) - top)
    total = tl.sum(kept) if NORMALIZE else tl.sum(tl.exp(x - top))
    tl.store(ids + row * TOP_K + j, chosen, mask=j < TOP_K)
    tl.store(weights + row * TOP_K + j, kept / total, mask=j < TOP_K)


def route(gpu: Gpu, logits: Tensor, top_k: int, normalize: bool) -> Routing:
    rows, experts = logits.shape
    routing = Routing(
        logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    )
    gpu.launch(
        _route,
        (rows,),
        *(logits.contiguous(), *routing),
        EXPERTS=experts,
        BLOCK=next_power_of_2(experts),
        TOP_K=top_k,
        K_BLOCK=next_power_of_2(top_k),
        NORMALIZE=normalize,
        num_warps=1,
    )
    return routing


@triton.jit
def _route_groups(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    G_BLOCK: tl.constexpr,
    M_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    g, m, j = tl.arange(0, G_BLOCK), tl.arange(0, M_BLOCK)[None, :], tl.arange(0, K_BLOCK)
    e, live = g[:, None] * GROUP_SIZE + m, (g[:, None] < GROUPS) & (m < GROUP_SIZE)
    biases = tl.load(bias + e, mask=live, other=float("-inf"))
    pdl_wait(PDL)
    row = tl.program_id(0)
    row_logits = logits + row * (GROUPS * GROUP_SIZE)
    scores = tl.sigmoid(tl.load(row_logits + e, mask=live, other=0.0)) + biases
    if TOP_GROUPS < GROUPS:
        first = tl.max(scores, 1)
        leader = tl.min(tl.where(scores == first[:, None], m, M_BLOCK), 1)
        second = tl.max(tl.where(m == leader[:, None], float("-inf"), scores), 1)
        own = _sort_keys(first + second, g < GROUPS)[:, None]
        others = tl.trans(own)
        ahead = (others > own) | ((others == own) & (g[None, :] < g[:, None]))
        live &= tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS
    chosen = _top_k(_sort_keys(scores, live), e, 2**30, TOP_K, K_BLOCK)
    kept = tl.sigmoid(tl.load(row_logits + chosen, mask=j < TOP_K, other=float("-inf")))
    if NORMALIZE:
        kept /= tl.sum(kept) + NORM_EPS
    tl.store(ids + row * TOP_K + j, chosen, mask=j < TOP_K)
    tl.store(weights + row * TOP_K + j, kept * scale, mask=j < TOP_K)


def route_groups(gpu: Gpu, logits: Tensor, spec: Groups) -> Routing:
    (rows, experts), top_k = logits.shape, spec.top_k
    result = Routing(
        logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    )
    gpu.launch(
        _route_groups,
        (rows,),
        *(logits.contiguous(), spec.bias, *result, float(spec.scale)),
        GROUPS=spec.groups,
        GROUP_SIZE=experts // spec.groups,
        TOP_GROUPS=spec.top_groups,
        TOP_K=top_k,
        G_BLOCK=next_power_of_2(spec.groups),
        M_BLOCK=next_power_of_2(experts // spec.groups),
        K_BLOCK=next_power_of_2(top_k),
        NORMALIZE=spec.normalize,
        num_warps=1,
    )
    return result
