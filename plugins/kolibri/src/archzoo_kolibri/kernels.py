"""Restricting an indexer's scores to the blocks that were chosen first."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import launch
from archzoo.layers.triton import pdl_sync

SPLITS, TILE = 8, 512


@triton.jit(do_not_specialize=["width"])
def _restrict(
    scores: tl.tensor,
    lengths: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    POOL_BLOCK: tl.constexpr,
    SINKS: tl.constexpr,
    LOCAL: tl.constexpr,
    CHOSEN: tl.constexpr,
    STEPS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each key seeks its block by bisection, since a row's blocks ascend and are followed by -1."""
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row)
    if length <= TOP_K:
        return
    blocks += row * CHOSEN
    for start in range(tl.program_id(1) * TILE, length, tl.num_programs(1) * TILE):
        j = start + tl.arange(0, TILE)
        at = tl.zeros((TILE,), tl.int32)
        for step in tl.static_range(STEPS):
            later = at + (1 << (STEPS - 1 - step))
            block = tl.load(blocks + later, mask=later < CHOSEN, other=-1)
            at = tl.where((block >= 0) & (block <= j // POOL_BLOCK), later, at)
        always = (j < SINKS) | (j >= length - LOCAL)
        changed = (always | (tl.load(blocks + at) != j // POOL_BLOCK)) & (j < length)
        tl.store(scores + row * width + j, tl.where(always, float("inf"), float("-inf")), changed)


def restrict(
    scores: Tensor, lengths: Tensor, blocks: Tensor, top_k: int, block: int, sinks: int, local: int
) -> None:
    launch(
        _restrict,
        (len(scores), SPLITS),
        *(scores, lengths, blocks, scores.stride(0)),
        TOP_K=top_k,
        POOL_BLOCK=block,
        SINKS=sinks,
        LOCAL=local,
        CHOSEN=blocks.shape[1],
        STEPS=(blocks.shape[1] - 1).bit_length(),
        TILE=TILE,
    )
