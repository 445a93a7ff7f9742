"""Attention whose keys are split among programs, with a launch of its own to merge the parts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.triton.attention.online_softmax import LOWEST, joined
from archzoo.kernels.triton.common import signal, wait
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two


class Parts(NamedTuple):
    """For each (row, head), which is an owner. The fields are a kernel's arguments."""

    means: Tensor
    """[owners, splits, size]"""
    logs: Tensor
    """[owners, splits]: of each split's total weight, in base 2."""
    counts: Tensor
    """[owners]: the splits that were used. A padding row's may be anything."""

    @classmethod
    def empty(cls, like: Tensor, owners: int, splits: int, size: int) -> "Parts":
        owners = owners if splits > 1 else 1
        return cls(
            like.new_empty(owners, splits, size),
            like.new_empty(owners, splits, dtype=torch.float32),
            like.new_empty(owners, dtype=torch.int32),
        )


@triton.jit
def leave(
    state: tl.tuple,
    scale: tl.tensor,
    target: tl.tensor,
    parts: tl.tuple,
    place: tl.tuple,
    real: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Store a split's running softmax in `parts`, or if there is no other, the result at `target`.

    `place` is the lines' owners (a column), this split, the splits used, and the most there are.
    """
    top, total, mix = state
    means, logs, counts = parts
    owner, split, used, splits = place
    total = tl.where(total == 0, 1.0, total)  # a line may see nothing in a whole stretch
    if splits > 1:
        target = means + (owner * splits + split) * SIZE
        tl.store(logs + owner * splits + split, (top + tl.log2(total))[:, None], mask=real)
        tl.store(counts + owner, used, mask=real & (split == 0))
    d = tl.arange(0, mix.shape[1])[None, :]
    tl.store(target + d, mix * (scale / total)[:, None], mask=real & (d < SIZE))


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Average one owner's splits by their total weights, always in the same order."""
    STEP: tl.constexpr = 16
    signal(HOPPER)
    wait(HOPPER)
    owner, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    used = tl.minimum(tl.load(counts + owner), splits)
    means += owner * splits * SIZE
    logs += owner * splits
    top = tl.full((), LOWEST, tl.float32)
    total, mix = tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in tl.range(0, used, STEP, num_stages=1):
        values, weights = (), ()
        for j in tl.static_range(STEP):
            valid = first + j < used
            values += (tl.load(means + (first + j) * SIZE + d, valid & (d < SIZE), 0.0),)
            weights += (tl.load(logs + first + j, valid, LOWEST),)
        top, total, mix = joined((top, total, mix), values, weights)
    tl.store(out + owner * STRIDE + d, mix / total, mask=d < SIZE)


def merge(gpu: Gpu, parts: Parts, out: Tensor, stride: int) -> None:
    """Each owner's result begins `stride` elements after the last one's."""
    owners, splits, size = parts.means.shape
    if splits > 1:
        block = power_of_two(size)
        sizes = {"SIZE": size, "STRIDE": stride, "BLOCK": block}
        warps = clamp(block // 128, 1, 4)
        gpu.launch(_merge_splits, (owners,), out, *parts, splits, **sizes, num_warps=warps)
