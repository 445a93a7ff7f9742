"""Each query's best keys, with no sort: bisection finds the k-th score, and a scan collects.

A long row is first cut down. Split into `BLOCK` groups, it has at least k scores that reach the
k-th largest of the groups' maxima, and few more. Those fit in registers, where bisection is fast.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import TopK
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2

_ABSENT = tl.constexpr(-(2**31))
"""Below the rank of any score."""


@triton.jit
def _ranks(scores: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Int32 in the order of the scores, where both zeros are equal."""
    bits = tl.load(scores, mask=present, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(present, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _ABSENT)


@triton.jit
def _listed(
    scores: tl.tensor, kept: tl.tensor, at: tl.tensor, count: tl.tensor, cut: tl.tensor
) -> Any:
    """The ids and ranks of these candidates: those in `kept`, if the row was `cut` down."""
    ids = tl.where(cut, tl.load(kept + at, mask=cut & (at < count), other=0), at)
    return ids, _ranks(scores + ids, at < count)


@triton.jit
def _reaching(least: tl.tensor, first: tl.tensor, rest: tl.tuple, BLOCK: tl.constexpr) -> tl.tensor:
    """How many candidates have at least this rank. The `first` block of them is in registers."""
    scores, kept, count, cut = rest
    reach = (first >= least).to(tl.int32)
    for start in tl.range(BLOCK, count, BLOCK, num_stages=1):
        _, ranks = _listed(scores, kept, start + tl.arange(0, BLOCK), count, cut)
        reach += (ranks >= least).to(tl.int32)
    return tl.sum(reach)


@triton.jit
def _cut_down(
    scores: tl.tensor, kept: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """List in `kept` some candidates that include the best, and return how many."""
    lane = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), _ABSENT, tl.int32)
    for start in tl.range(0, count, BLOCK, loop_unroll_factor=2):
        maxima = tl.maximum(maxima, _ranks(scores + start + lane, start + lane < count))
    least = tl.full((), _ABSENT, tl.int32)
    for step in range(20):  # a bound needs only the leading bits
        trial = least ^ (tl.full((), 1, tl.int32) << (31 - step))
        least = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= TOP_K, trial, least)
    listed = tl.zeros((), tl.int32)
    ahead = _ranks(scores + lane, lane < count)
    for start in tl.range(0, count, BLOCK, num_stages=1):
        keep = (ahead >= least) & (start + lane < count)
        ahead = _ranks(scores + start + BLOCK + lane, start + BLOCK + lane < count)
        tl.store(kept + listed + tl.cumsum(keep.to(tl.int32)) - 1, start + lane, mask=keep)
        listed += tl.sum(keep.to(tl.int32))
    tl.debug_barrier()
    return listed


@triton.jit
def _top_keys(
    scores: tl.tensor,
    kept: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    KEEP_TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one head of one row."""
    pdl_trigger(PDL)
    pdl_wait(PDL)
    line, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    length = tl.load(lengths + line // HEADS)
    blocks = tl.cdiv(length, KEY_BLOCK)
    count = length // KEY_BLOCK if KEEP_TAIL else blocks
    scores, kept, out = scores + line * width, kept + line * width, out + line * (TOP_K + KEEP_TAIL)
    if count <= TOP_K:
        for start in range(0, TOP_K + KEEP_TAIL, BLOCK):
            at = start + lane
            tl.store(out + at, tl.where(at < blocks, at, -1), mask=at < TOP_K + KEEP_TAIL)
        return
    if KEEP_TAIL:
        tl.store(out + TOP_K, tl.where(blocks > count, count, -1))
    cut = count > BLOCK
    if cut:
        count = _cut_down(scores, kept, count, TOP_K, BLOCK)
    _, first = _listed(scores, kept, lane, count, cut)
    rest = scores, kept, count, cut
    least, reach, bit = tl.full((), _ABSENT, tl.int32), count, tl.full((), 31, tl.int32)
    beyond = tl.zeros((), tl.int32)
    while (bit >= 0) & (reach > TOP_K):
        trial = least ^ (tl.full((), 1, tl.int32) << bit)
        found = _reaching(trial, first, rest, BLOCK)
        least, reach = (
            tl.where(found >= TOP_K, trial, least),
            tl.where(found >= TOP_K, found, reach),
        )
        beyond = tl.where(found >= TOP_K, beyond, found)
        bit -= 1
    # If too many still reach the least rank, `beyond` exceed it and the earliest ties fill up.
    ties, written = tl.where(reach > TOP_K, TOP_K - beyond, TOP_K), tl.zeros((), tl.int32)
    for start in tl.range(0, count, BLOCK, num_stages=1):
        ids, ranks = _listed(scores, kept, start + lane, count, cut)
        tied = ((ranks == least) & (start + lane < count)).to(tl.int32)
        take = ((ranks > least) | ((tied > 0) & (tl.cumsum(tied) <= ties))).to(tl.int32)
        tl.store(out + written + tl.cumsum(take) - 1, ids, mask=take > 0)
        ties, written = ties - tl.sum(tied), written + tl.sum(take)


def top_keys(gpu: Gpu, scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
    block = clamp(next_power_of_2(2 * rule.top_k), 64 if gpu.interpreted else 2048, 8192)
    gpu.launch(
        _top_keys,
        (len(scores) * rule.heads,),
        *(scores, torch.empty_like(scores, dtype=torch.int32), lengths, out, scores.shape[2]),
        HEADS=rule.heads,
        TOP_K=rule.top_k,
        KEY_BLOCK=rule.block,
        KEEP_TAIL=int(rule.keep_tail),
        BLOCK=block,
        num_warps=clamp(block // 256, 4, 16),
    )
