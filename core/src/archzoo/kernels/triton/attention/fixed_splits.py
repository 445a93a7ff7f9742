"""Batch-invariant split-KV: keys are split at fixed positions, and the splits joined in order.

One program may do that for all splits, or each split may have a program and `merge` join them. The
arithmetic is the same, so a few long sequences can fill the GPU and still give a prefill's bits.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.attention.online_softmax import (
    LOWEST,
    Dims,
    add_sinks,
    cache_arguments,
    scoring_arguments,
)
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu

SPLITS = 96
"""The first `_EARLY` have `_SHORT` keys, the others `_LONG`, and the last has all that are left."""
_EARLY, _SHORT, _LONG = tl.constexpr(64), tl.constexpr(512), tl.constexpr(4096)
_LAST = tl.constexpr(SPLITS - 1)


@triton.jit
def split_of(position: tl.tensor) -> tl.tensor:
    late = tl.minimum((position - _EARLY * _SHORT) // _LONG + _EARLY, _LAST)
    return tl.where(position < _EARLY * _SHORT, position // _SHORT, late)


@triton.jit
def split_start(split: tl.tensor) -> tl.tensor:
    start = split * _SHORT + tl.maximum(split - _EARLY, 0) * (_LONG - _SHORT)
    return tl.where(split > _LAST, 2**30, start)


@triton.jit
def join(state: tl.tuple, later: tl.tuple) -> Any:
    """Two states of the online softmax as one. A state that saw no key changes no bit."""
    row_max = tl.maximum(state[0], later[0])
    old, new = tl.exp2(state[0] - row_max), tl.exp2(later[0] - row_max)
    acc = state[2] * old[:, None] + later[2] * new[:, None]
    return row_max, state[1] * old + later[1] * new, acc


@triton.jit
def store_state(
    state: tl.tuple, scratch: tl.tensor, line: tl.tensor, split: tl.tensor, live: tl.tensor
) -> None:
    """`scratch` is [output rows, SPLITS, BLOCK_V + 4], and `line` a column of output rows."""
    BLOCK_V: tl.constexpr = state[2].shape[1]
    at = scratch + (line * (_LAST + 1) + split) * (BLOCK_V + 4)
    tl.store(at + tl.arange(0, BLOCK_V)[None, :], state[2], mask=live)
    tl.store(at + BLOCK_V, state[0][:, None], mask=live)
    tl.store(at + BLOCK_V + 1, state[1][:, None], mask=live)


@triton.jit
def _merge_fixed(
    scratch: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    SCORING: tl.constexpr,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one head of one decoding row."""
    WINDOW: tl.constexpr = SCORING[1]
    STEP: tl.constexpr = 16
    pdl_trigger(PDL)
    line = tl.program_id(0) + tl.zeros((1,), tl.int64)
    length = tl.load(lengths + tl.program_id(0) // HEADS)
    pdl_wait(PDL)
    if length == 0:
        return
    first = 0 if WINDOW is None else split_of(tl.maximum(length - WINDOW, 0))
    end, e = split_of(length - 1) + 1, tl.arange(0, BLOCK_V)[None, :]
    state = (
        tl.full((1,), LOWEST, tl.float32),
        tl.zeros((1,), tl.float32),
        tl.zeros((1, BLOCK_V), tl.float32),
    )
    for split in tl.range(first, end, STEP, num_stages=1):
        parts = ()
        for j in tl.static_range(STEP):
            at, used = scratch + (line * (_LAST + 1) + split + j) * (BLOCK_V + 4), split + j < end
            row_max, row_sum = (
                tl.load(at + BLOCK_V, used, LOWEST),
                tl.load(at + BLOCK_V + 1, used, 0.0),
            )
            parts += ((row_max, row_sum, tl.load(at[:, None] + e, used, 0.0)),)
        for j in tl.static_range(STEP):
            state = join(state, parts[j])
    state = add_sinks(state, sinks, line if SCORING[6] else line % HEADS, True)
    result = state[2] * (value_scale / state[1])[:, None]
    tl.store(out + line[:, None] * V_DIM + e, result, mask=e < V_DIM)


def merge(
    gpu: Gpu, scratch: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    _, _, _, sinks, _, scoring = scoring_arguments(spec)
    gpu.launch(
        _merge_fixed,
        (len(scratch),),
        *(scratch, out, batch.device.lengths, cache_arguments(cache)[-1], sinks, scoring),
        HEADS=spec.heads,
        V_DIM=spec.v_dim,
        BLOCK_V=Dims.of(spec).block_v,
        num_warps=1 if spec.v_dim <= 128 else 4,
    )
