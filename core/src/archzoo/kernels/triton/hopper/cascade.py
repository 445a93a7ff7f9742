"""Cascade attention for a few large groups, with the producer and the loop of `prefill.py`.

A program takes 128 (sequence, query head) pairs of one group and one KV head, and one split of the
group's shared pages.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from archzoo.kernels.batch import FEW_GROUPS, Batch
from archzoo.kernels.specs import AttentionSpec, LayerCache
from archzoo.kernels.triton.attention.cascade import MAX_SPLITS
from archzoo.kernels.triton.attention.online_softmax import LOG2_E, LOWEST, find_tile
from archzoo.kernels.triton.attention.split_kv import SplitResults
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu
from archzoo.kernels.triton.hopper import prefill
from archzoo.kernels.triton.hopper.prefill import PAGE, allocate_rings, attend, produce


def serves(spec: AttentionSpec, queries: Tensor, cache: LayerCache, batch: Batch) -> bool:
    """Smaller groups would leave most of a tile empty."""
    shape = batch.shape
    large = shape.few_groups and shape.sequences * spec.heads // spec.kv_heads >= 2 * PAGE.value
    return large and prefill.takes(spec, queries, cache, batch)


@gluon.jit
def _output_rows(lines: gl.tuple, SIZES: gl.constexpr, LAYOUT: gl.constexpr) -> Any:
    """Each of a consumer's lines as `sequence * HEADS + head`, and whether it exists."""
    HEADS: gl.constexpr = SIZES[0]
    GQA: gl.constexpr = SIZES[1]
    members, first_line, count, first_head = lines
    line = first_line + gl.arange(0, PAGE, gl.SliceLayout(1, LAYOUT))
    row = gl.load(members + line // GQA, line < count, 0)
    return row * HEADS + first_head + line % GQA, line < count


@gluon.jit
def _consume(
    tensors: gl.tuple,
    rings: gl.tuple,
    lines: gl.tuple,
    span: gl.tuple,
    scale: gl.tensor,
    SIZES: gl.constexpr,
) -> None:
    HEAD_DIM: gl.constexpr = SIZES[2]
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    queries, partials, lses, counts = tensors
    end, split, used = span
    row, live = _output_rows(lines, SIZES, ROWS)
    d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, ROWS))[None, :]
    q = gl.load(queries + row[:, None] * HEAD_DIM + d, live[:, None], 0.0)
    q = gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 2))
    row_max = gl.full((PAGE,), LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    state = row_max, gl.zeros_like(row_max), gl.zeros((PAGE, HEAD_DIM), gl.float32, OUTPUT)
    after_all_keys = gl.zeros((PAGE,), gl.int32, gl.SliceLayout(1, SCORES)) + end
    row_max, row_sum, acc = attend(state, q, rings, (after_all_keys, end // (2 * PAGE), end), scale)
    target = partials + (row[:, None] * MAX_SPLITS + split) * HEAD_DIM + d
    gl.store(target, gl.convert_layout(acc.to(q.dtype), ROWS), live[:, None])
    lse = gl.convert_layout(row_max + gl.log2(row_sum), row.type.layout)
    gl.store(lses + row * MAX_SPLITS + split, lse, live)
    gl.store(counts + row, gl.zeros_like(row) + used, live & (split == 0))


@gluon.jit(do_not_specialize=["pages_per_head", "sequences", "sm_count"])
def _hopper_cascade(
    queries: gl.tensor,
    keys: gl.base_value,
    values: gl.base_value,
    pages_per_head: gl.tensor,
    partials: gl.tensor,
    lses: gl.tensor,
    counts: gl.tensor,
    group_starts: gl.tensor,
    group_rows: gl.tensor,
    shared_pages: gl.tensor,
    page_starts: gl.tensor,
    pages: gl.tensor,
    sequences: gl.tensor,
    sm_count: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    GQA: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    KV_HEADS: gl.constexpr = HEADS // GQA
    SIZES: gl.constexpr = HEADS, GQA, keys.block_type.shape[2]
    pdl_trigger(PDL)
    s = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    listed = s < sequences
    sizes = gl.load(group_starts + s + 1, listed, 0) - gl.load(group_starts + s, listed, 0)
    tiles = gl.maximum(gl.sum(gl.cdiv(sizes * GQA, 2 * PAGE), 0), 1) * KV_HEADS
    splits = gl.minimum(gl.maximum(sm_count // tiles, 1), MAX_SPLITS)
    split, tile = gl.program_id(0) // tiles, gl.program_id(0) % tiles
    kv_head = tile % KV_HEADS
    group, tile = find_tile(tile // KV_HEADS, s, listed, group_starts, GQA, 2 * PAGE)
    first = gl.load(group_starts + group)
    count, leader = (gl.load(group_starts + group + 1) - first) * GQA, gl.load(group_rows + first)
    shared = gl.load(shared_pages + leader)
    per_split = 2 * gl.cdiv(shared, 2 * splits)
    end = gl.minimum(per_split, shared - split * per_split) * PAGE
    own_pages = pages + gl.load(page_starts + leader) + split * per_split
    rings = allocate_rings(keys)
    pdl_wait(PDL)
    if end > 0:
        tensors, span = (queries, partials, lses, counts), (end, split, gl.cdiv(shared, per_split))
        members, line, head = group_rows + first, tile * 2 * PAGE, kv_head * GQA
        scale *= LOG2_E
        gl.warp_specialize(
            [
                (_consume, (tensors, rings, (members, line, count, head), span, scale, SIZES)),
                (
                    _consume,
                    (tensors, rings, (members, line + PAGE, count, head), span, scale, SIZES),
                ),
                (produce, ((keys, values), rings, own_pages, kv_head * pages_per_head, end)),
            ],
            [4, 1],  # the warps and the registers of the last two
            [240, 24],
        )


def attend_shared(
    gpu: Gpu, queries: Tensor, spec: AttentionSpec, cache: LayerCache, batch: Batch
) -> SplitResults:
    """As `attention.cascade.attend_shared`."""
    indices, sequences = batch.device, batch.shape.sequences
    gqa, page = spec.heads // spec.kv_heads, batch.page_size
    parts = SplitResults.empty(queries, sequences * spec.heads, MAX_SPLITS.value, spec.v_dim)
    most_tiles = (sequences * gqa // (2 * page) + FEW_GROUPS) * spec.kv_heads
    gpu.launch(
        _hopper_cascade,
        (max(most_tiles, gpu.sm_count),),
        *(queries, *prefill.page_descriptors(cache), cache.keys.shape[1] // page, *parts),
        *(indices.group_starts, indices.group_rows, indices.shared_pages),
        *(indices.page_starts, indices.pages, sequences, gpu.sm_count, float(spec.scale)),
        HEADS=spec.heads,
        GQA=gqa,
    )
    return parts
