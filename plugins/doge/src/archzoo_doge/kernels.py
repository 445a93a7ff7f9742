"""The scores of an indexer that keeps them in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.layers import Paged, launch
from archzoo.layers.triton import pdl_sync

SPLITS, BLOCK = 4, 512


@triton.jit(do_not_specialize=["width"])
def _copy_scores(
    pool: tl.tensor,
    pages: tl.tensor,
    page_starts: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = tl.load(lengths + row)
    if length <= TOP_K:
        return
    pages += tl.load(page_starts + row)
    for start in range(tl.program_id(2) * BLOCK, length, tl.num_programs(2) * BLOCK):
        j = start + tl.arange(0, BLOCK)
        page = tl.load(pages + j // PAGE_SIZE, mask=j < length, other=0).to(tl.int64)
        entry = tl.load(pool + page * PAGE_STRIDE + j % PAGE_SIZE * HEADS + head, mask=j < length)
        tl.store(scores + (row * HEADS + head) * width + j, entry.to(tl.float32), mask=j < length)


def copy_scores(entries: Paged, scores: Tensor, top_k: int) -> None:
    rows, heads, width = scores.shape
    launch(
        _copy_scores,
        (rows, heads, SPLITS),
        *(*entries[:4], scores, width),
        PAGE_STRIDE=entries.pool.stride(0),
        PAGE_SIZE=entries.page_size,
        HEADS=heads,
        TOP_K=top_k,
        BLOCK=BLOCK,
    )
