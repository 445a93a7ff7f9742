"""Causal prefill attention as in FlashAttention-3.

A program takes 128 (token, query head) pairs of one KV head. Its two consumers have 64 each and run
unsynchronised, so that one's softmax overlaps the other's matmuls.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from archzoo.kernels.batch import MAX_SEQUENCES, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.attention.online_softmax import LOG2_E, LOWEST, find_tile
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu
from archzoo.kernels.triton.hopper import pipeline
from archzoo.kernels.triton.hopper.pipeline import allocate_barriers, allocate_stages, wait_for

PAGE = gl.constexpr(64)
"""Tokens in a page, and a consumer's queries. A step of the loop takes two pages."""
STAGES = gl.constexpr(2)


def serves(spec: AttentionSpec, queries: Tensor, cache: LayerCache, batch: Batch) -> bool:
    """In a small step, the portable kernel's smaller programs keep more SMs busy."""
    return batch.shape.rows > 256 and takes(spec, queries, cache, batch)


def takes(spec: AttentionSpec, queries: Tensor, cache: LayerCache, batch: Batch) -> bool:
    return (
        batch.page_size == PAGE
        and spec.head_dim in (64, 128)
        and spec.v_dim == spec.head_dim
        and spec.distance_bias is None
        and not spec.has_row_sinks
        and spec.scale > 0
        and all(x is None for x in (spec.window, spec.soft_cap, spec.slopes, spec.block_mask))
        and cache.keys.dtype == queries.dtype
        and pipeline.takes(cache.keys, cache.values)
    )


def page_descriptors(cache: LayerCache) -> list[Any]:
    """For the keys and the values, as [KV heads * pages, tokens, head size]."""
    page, size = PAGE.value, cache.keys.shape[2]
    return [pipeline.descriptor(t.view(-1, page, size), 1, page, size) for t in cache[:2]]


@gluon.jit
def allocate_rings(keys: gl.base_value) -> Any:
    rings = ()
    for _ in gl.static_range(2):
        barriers = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2)
        rings += ((allocate_stages(keys, 2 * STAGES), barriers[0], barriers[1]),)
    return rings


@gluon.jit
def _past_end(page: gl.tensor, end: gl.tensor) -> gl.tensor:
    """A page's slots from `end` on, which may hold NaN.

    Its copy starts that many rows early, outside the page, so zeros come first instead.
    """
    return gl.minimum(gl.maximum((page + 1) * PAGE - end, 0), PAGE)


@gluon.jit
def produce(
    sources: gl.tuple, rings: gl.tuple, pages: gl.tensor, head_start: gl.tensor, end: gl.tensor
) -> None:
    for step in range(gl.cdiv(end, 2 * PAGE)):
        stage, starts = step % STAGES, ()
        for i in gl.static_range(2):
            page = gl.load(pages + gl.minimum(2 * step + i, (end - 1) // PAGE))
            starts += ((head_start + page, -_past_end(2 * step + i, end), 0),)
        for kind in gl.static_range(2):  # keys, then values
            tiles, full, empty = rings[kind]
            wait_for(empty, step - STAGES)
            mbarrier.expect(full.index(stage), 2 * sources[kind].block_type.nbytes)
            for i in gl.static_range(2):
                target = tiles.index(2 * stage + i)
                tma.async_copy_global_to_shared(sources[kind], starts[i], full.index(stage), target)


@gluon.jit
def _page_of(tiles: gl.shared_memory_descriptor, step: gl.tensor, INDEX: gl.constexpr) -> Any:
    return tiles.index(step % STAGES * 2 + INDEX).reshape((PAGE, tiles.shape[3]))


@gluon.jit
def _causal(scores: gl.tensor, position: gl.tensor, page: gl.tensor, end: gl.tensor) -> gl.tensor:
    n = gl.arange(0, PAGE, gl.SliceLayout(0, scores.type.layout))[None, :] - _past_end(page, end)
    return gl.where((n >= 0) & (page * PAGE + n <= position[:, None]), scores, float("-inf"))


@gluon.jit
def _offsets(lines: gl.tuple, SIZES: gl.constexpr) -> Any:
    """Where a consumer's queries and outputs lie, and which of them exist."""
    HEADS: gl.constexpr = SIZES[0]
    GROUP: gl.constexpr = SIZES[1]
    HEAD_DIM: gl.constexpr = SIZES[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    first_line, count = lines
    line = first_line + gl.arange(0, PAGE, gl.SliceLayout(1, LAYOUT))[:, None]
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, LAYOUT))[None, :]
    return (line // GROUP * HEADS + line % GROUP).to(gl.int64) * HEAD_DIM + d, line < count


@gluon.jit
def _issue_qk(q: gl.tensor, keys: gl.tuple, step: gl.tensor) -> Any:
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE, 16])
    zeros, products = gl.zeros((PAGE, PAGE), gl.float32, SCORES), ()
    wait_for(keys[1], step)
    for i in gl.static_range(2):
        k = _page_of(keys[0], step, i).permute((1, 0))
        products += (warpgroup_mma(q, k, zeros, use_acc=False, is_async=True),)
    return products


@gluon.jit
def _issue_pv(weights: gl.tuple, values: gl.tuple, step: gl.tensor, acc: gl.tensor) -> Any:
    wait_for(values[1], step)
    for i in gl.static_range(2):
        acc = warpgroup_mma(weights[i], _page_of(values[0], step, i), acc, is_async=True)
    return acc


@gluon.jit
def _softmax(
    state: gl.tuple,
    scores: gl.tuple,
    step: gl.tensor,
    limits: gl.tuple,
    scale: gl.tensor,
    DTYPE: gl.constexpr,
) -> Any:
    """The new state, with `acc` rescaled, and the weights that `_issue_pv` has yet to add to it."""
    row_max, row_sum, acc = state
    first, second = scores
    position, unmasked, end = limits
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    if step >= unmasked:
        first = _causal(first, position, 2 * step, end)
        second = _causal(second, position, 2 * step + 1, end)
    new_max = gl.maximum(row_max, gl.max(gl.maximum(first, second), 1) * scale)
    first = gl.exp2(first * scale - new_max[:, None])
    second = gl.exp2(second * scale - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + gl.sum(first + second, 1)
    acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    weights = (
        gl.convert_layout(first.to(DTYPE), OPERAND),
        gl.convert_layout(second.to(DTYPE), OPERAND),
    )
    return (new_max, row_sum, acc), weights


@gluon.jit
def attend(
    state: gl.tuple, q: gl.tensor, rings: gl.tuple, limits: gl.tuple, scale: gl.tensor
) -> Any:
    """The state after all the keys that `produce` brings, with `acc` normalised.

    `limits` are each line's position, the steps that need no mask, and the end of the keys.
    """
    OUTPUT: gl.constexpr = state[2].type.layout
    keys, values = rings
    steps = gl.cdiv(limits[2], 2 * PAGE)
    scores = warpgroup_mma_wait(0, _issue_qk(q, keys, 0))
    mbarrier.arrive(keys[2].index(0))
    state, weights = _softmax(state, scores, 0, limits, scale, q.dtype)
    for step in range(1, steps):  # both matmuls at once, so that the consumers take long turns
        products = _issue_qk(q, keys, step)
        done = warpgroup_mma_wait(
            0, (products[0], products[1], _issue_pv(weights, values, step - 1, state[2]))
        )
        mbarrier.arrive(keys[2].index(step % STAGES))
        mbarrier.arrive(values[2].index((step - 1) % STAGES))
        state, weights = _softmax(
            (state[0], state[1], done[2]), (done[0], done[1]), step, limits, scale, q.dtype
        )
    acc = warpgroup_mma_wait(0, (_issue_pv(weights, values, steps - 1, state[2]),))
    acc *= gl.convert_layout(1 / state[1], gl.SliceLayout(1, OUTPUT))[:, None]
    return state[0], state[1], acc


@gluon.jit
def _consume(
    tensors: gl.tuple, rings: gl.tuple, span: gl.tuple, scale: gl.tensor, SIZES: gl.constexpr
) -> None:
    """A line is a (token, query head) pair. `cached` tokens come before the sequence's line 0."""
    GROUP: gl.constexpr = SIZES[1]
    HEAD_DIM: gl.constexpr = SIZES[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    queries, out, sinks = tensors[0], tensors[1], tensors[2] if SIZES[3] else None
    first_line, count, cached, end = span
    at, live = _offsets((first_line, count), SIZES)
    q = gl.convert_layout(gl.load(queries + at, live, 0.0), gl.DotOperandLayout(0, SCORES, 2))
    line = first_line + gl.arange(0, PAGE, gl.SliceLayout(1, SCORES))
    unmasked = gl.minimum(cached + first_line // GROUP, end) // (2 * PAGE)
    limits = cached + line // GROUP, unmasked, end
    row_max = gl.full((PAGE,), LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    row_sum = gl.zeros_like(row_max)
    if sinks is not None:
        row_max = gl.maximum(gl.load(sinks + line % GROUP).to(gl.float32) * LOG2_E, LOWEST)
        row_sum += 1
    state = row_max, row_sum, gl.zeros((PAGE, HEAD_DIM), gl.float32, OUTPUT)
    acc = attend(state, q, rings, limits, scale)[2]
    at, live = _offsets((first_line, count), SIZES)
    gl.store(out + at, gl.convert_layout(acc.to(q.dtype), at.type.layout), live)


@gluon.jit(do_not_specialize=["sequences", "pages_per_head"])
def _hopper_prefill(
    queries: gl.tensor,
    keys: gl.base_value,
    values: gl.base_value,
    pages_per_head: gl.tensor,
    out: gl.tensor,
    decoding: gl.tensor,
    row_starts: gl.tensor,
    lengths: gl.tensor,
    page_starts: gl.tensor,
    pages: gl.tensor,
    sequences: gl.tensor,
    scale: gl.tensor,
    sinks: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    SEQUENCES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    HEAD_DIM: gl.constexpr = keys.block_type.shape[2]
    SIZES: gl.constexpr = HEADS, GROUP, HEAD_DIM, sinks is not None
    pdl_trigger(PDL)
    kv_head, tile = gl.program_id(0) % (HEADS // GROUP), gl.program_id(0) // (HEADS // GROUP)
    s = gl.arange(0, SEQUENCES, gl.BlockedLayout([8], [32], [4], [0]))
    prefills = (s >= gl.load(decoding)) & (s < sequences)
    sequence, tile = find_tile(tile, s, prefills, row_starts, GROUP, 2 * PAGE)
    rings = allocate_rings(keys)
    pdl_wait(PDL)
    if sequence < sequences:
        first_row, length = gl.load(row_starts + sequence), gl.load(lengths + sequence)
        tokens, first_line = gl.load(row_starts + sequence + 1) - first_row, tile * 2 * PAGE
        count, cached = tokens * GROUP, length - tokens
        end = gl.minimum(cached + gl.cdiv(first_line + 2 * PAGE, GROUP), length)
        at = (first_row.to(gl.int64) * HEADS + kv_head * GROUP) * HEAD_DIM
        tensors = queries + at, out + at
        if sinks is not None:
            tensors += (sinks + kv_head * GROUP,)
        own_pages = pages + gl.load(page_starts + sequence)
        scale *= LOG2_E
        gl.warp_specialize(
            [
                (_consume, (tensors, rings, (first_line, count, cached, end), scale, SIZES)),
                (_consume, (tensors, rings, (first_line + PAGE, count, cached, end), scale, SIZES)),
                (produce, ((keys, values), rings, own_pages, kv_head * pages_per_head, end)),
            ],
            [4, 1],  # the warps and the registers of the last two
            [240, 24],
        )


def prefill(
    gpu: Gpu, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch, out: Tensor
) -> None:
    """Fill the rows of `out` that do not belong to decoding sequences."""
    indices, shape, page = batch.device, batch.shape, batch.page_size
    group = spec.heads // spec.kv_heads
    gpu.launch(
        _hopper_prefill,
        (((shape.rows * group - 1) // (2 * page) + shape.sequences) * spec.kv_heads,),
        *(queries, *page_descriptors(cache), cache.keys.shape[1] // page, out, indices.decoding),
        *(indices.row_starts, indices.lengths, indices.page_starts, indices.pages),
        *(shape.sequences, float(spec.scale), spec.sinks),
        HEADS=spec.heads,
        GROUP=group,
        SEQUENCES=MAX_SEQUENCES,
    )
