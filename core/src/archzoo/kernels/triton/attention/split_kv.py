"""Split-KV with a separate merge kernel, for the verify step and MLA."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.triton.attention.online_softmax import LOWEST, merge_splits
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2


class SplitResults(NamedTuple):
    """Scratch memory, by output row: a (token, head) pair. The fields are a kernel's arguments."""

    partials: Tensor
    """[output rows, splits, head_dim]: each split's normalised output."""
    lses: Tensor
    """[output rows, splits]: each split's log-sum-exp, in base 2."""
    counts: Tensor
    """[output rows]: the splits that were used. A padding row's may be anything."""

    @classmethod
    def empty(cls, like: Tensor, out_rows: int, splits: int, head_dim: int) -> "SplitResults":
        out_rows = out_rows if splits > 1 else 1
        return cls(
            like.new_empty(out_rows, splits, head_dim),
            like.new_empty(out_rows, splits, dtype=torch.float32),
            like.new_empty(out_rows, dtype=torch.int32),
        )


@triton.jit
def store_split(
    state: tl.tuple,
    scale: tl.tensor,
    target: tl.tensor,
    parts: tl.tuple,
    location: tl.tuple,
    live: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Store a split's output and LSE in `parts`, or with one split, the result at `target`.

    `location` is the output rows (a column), this split, the splits used, and the most there are.
    """
    row_max, row_sum, acc = state
    partials, lses, counts = parts
    out_row, split, used, splits = location
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a row may see no key in a whole split
    if splits > 1:
        target = partials + (out_row * splits + split) * HEAD_DIM
        tl.store(lses + out_row * splits + split, (row_max + tl.log2(row_sum))[:, None], mask=live)
        tl.store(counts + out_row, used, mask=live & (split == 0))
    d = tl.arange(0, acc.shape[1])[None, :]
    tl.store(target + d, acc * (scale / row_sum)[:, None], mask=live & (d < HEAD_DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    lses: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combine one output row's splits by their LSEs, always in the same order."""
    STEP: tl.constexpr = 16
    pdl_trigger(PDL)
    pdl_wait(PDL)
    out_row, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    used = tl.minimum(tl.load(counts + out_row), splits)
    partials += out_row * splits * HEAD_DIM
    lses += out_row * splits
    row_max = tl.full((), LOWEST, tl.float32)
    row_sum, acc = tl.zeros((), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    for first in tl.range(0, used, STEP, num_stages=1):
        values, split_lses = (), ()
        for j in tl.static_range(STEP):
            valid = first + j < used
            values += (tl.load(partials + (first + j) * HEAD_DIM + d, valid & (d < HEAD_DIM), 0.0),)
            split_lses += (tl.load(lses + first + j, valid, LOWEST),)
        row_max, row_sum, acc = merge_splits((row_max, row_sum, acc), values, split_lses)
    tl.store(out + out_row * STRIDE + d, acc / row_sum, mask=d < HEAD_DIM)


def merge(gpu: Gpu, parts: SplitResults, out: Tensor, stride: int) -> None:
    """Output rows lie `stride` elements apart in `out`."""
    out_rows, splits, head_dim = parts.partials.shape
    if splits > 1:
        block_d = next_power_of_2(head_dim)
        sizes = {"HEAD_DIM": head_dim, "STRIDE": stride, "BLOCK_D": block_d}
        warps = clamp(block_d // 128, 1, 4)
        gpu.launch(_merge, (out_rows,), out, *parts, splits, **sizes, num_warps=warps)
