"""The scan's prefill for sm_90, in Gluon, with the maths of `scan._prefill`.

It takes chunks of 64 tokens without spilling registers, and copies the next chunk and runs its
matmuls while it computes. Two programs fit an SM. For bf16, the log decays need no second float.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from archzoo.layers.triton import is_decoding, load_sequence, pdl_sync
from archzoo_nemotron.kernels import slots

TILE = gl.constexpr(64)
"""Tokens in a chunk, and rows of the state in a program."""
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # as Triton 3.6 names it


def serves(xbc: Tensor, zdt: Tensor, p: int, n: int) -> bool:
    aligned = not any(t.data_ptr() % 16 or t.shape[1] % 8 for t in (xbc, zdt))
    return aligned and xbc.dtype == torch.bfloat16 and p % TILE.value == 0 and n in (64, 128)


@gluon.jit
def _fetch(
    rings: gl.tuple,
    sources: gl.tuple,
    first: gl.tensor,
    length: gl.tensor,
    rows: gl.tensor,
    STRIDES: gl.constexpr,
) -> None:
    """Start to copy a chunk's x, b, c, z and decays. Tokens past the end arrive as zeros."""
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    stage, left = first // TILE % 2, length - first
    t = gl.arange(0, TILE, gl.SliceLayout(1, WIDE))[:, None]
    for i in gl.static_range(4):
        k = gl.arange(0, rings[i].shape[2], gl.SliceLayout(0, WIDE))[None, :]
        at = sources[i] + first.to(gl.int64) * STRIDES[i] + (t * STRIDES[i] + k)
        async_copy.async_copy_global_to_shared(rings[i].index(stage), at, t < left)
    token = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0]))
    for i in gl.static_range(3):
        vector = sources[4] + i * rows + first + token
        async_copy.async_copy_global_to_shared(rings[4].index(3 * stage + i), vector, token < left)
    async_copy.commit_group()


@gluon.jit
def _publish() -> None:
    """Let the tensor cores read what any thread has put into shared memory."""
    fence_async_shared()
    _barrier()


@gluon.jit
def _silu(z: gl.tensor) -> gl.tensor:
    total = 1 + gl.exp2(-1.4426950408889634 * z)
    rcp: gl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return z * gl.inline_asm_elementwise(rcp, "=f,f", [total], gl.float32, is_pure=True, pack=1)


@gluon.jit(do_not_specialize=["rows"])
def hopper_scan(
    xbc: gl.tensor,
    zdt: gl.tensor,
    pool: gl.tensor,
    out: gl.tensor,
    d: gl.tensor,
    indices: gl.tuple,
    decays: gl.tensor,
    rows: gl.tensor,
    HEADS: gl.constexpr,
    GROUPS: gl.constexpr,
    P: gl.constexpr,
    N: gl.constexpr,
    WIDTH: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    XBC: gl.constexpr = HEADS * P + 2 * GROUPS * N
    STRIDES: gl.constexpr = XBC, XBC, XBC, HEADS * P + HEADS
    SQUARE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    ACROSS: gl.constexpr = gl.SliceLayout(0, SQUARE)
    DOWN: gl.constexpr = gl.SliceLayout(1, SQUARE)
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    STORE: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
    pdl_sync(PDL)
    head, sequence = gl.program_id(1), gl.program_id(2)
    start, end, source, target = load_sequence(indices, sequence)
    if is_decoding(indices, sequence) | (start == end):
        return
    length, column = (end - start).to(gl.int32), head * P + gl.program_id(0) * TILE
    decays += head.to(gl.int64) * 4 * rows + start
    b_at = xbc + start * XBC + HEADS * P + head // (HEADS // GROUPS) * N
    x_at, z_at = xbc + start * XBC + column, zdt + start * STRIDES[3] + column
    sources = x_at, b_at, b_at + GROUPS * N, z_at, decays
    xs = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, TILE], SHARED)
    bs = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, N], SHARED)
    cs = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, N], SHARED)
    zs = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, TILE], SHARED)
    vectors = gl.allocate_shared_memory(
        gl.float32, [6, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    rings = xs, bs, cs, zs, vectors
    _fetch(rings, sources, gl.to_tensor(0), length, rows, STRIDES)
    p = gl.program_id(0) * TILE + gl.arange(0, TILE, gl.SliceLayout(1, STATE))[:, None]
    n = gl.arange(0, N, gl.SliceLayout(0, STATE))[None, :]
    state, _, pending = slots.load(pool + (source * HEADS + head) * WIDTH, source >= 0, p, n, P, N)
    state, skip = slots.replay(state, pending), gl.load(d + head)
    for first in range(0, length, TILE):
        stage = first // TILE % 2
        async_copy.wait_group(0)
        _publish()
        x, b, c = xs.index(stage).permute((1, 0)), bs.index(stage), cs.index(stage).permute((1, 0))
        zeros = gl.zeros((TILE, TILE), gl.float32, SQUARE)
        scores = warpgroup_mma(b, c, zeros, use_acc=False, is_async=True)
        rounded = gl.convert_layout(state.to(gl.bfloat16), gl.DotOperandLayout(0, SQUARE, 2))
        y = warpgroup_mma(rounded, c, zeros, use_acc=False, is_async=True)
        _fetch(rings, sources, first + TILE, length, rows, STRIDES)
        running = vectors.index(3 * stage).load(ACROSS)
        state *= gl.exp2(gl.min(running, 0))  # the last token's, since they only fall
        later = running[None, :]
        earlier = vectors.index(3 * stage).load(DOWN)[:, None]
        step = vectors.index(3 * stage + 1).load(DOWN)[:, None]
        scores, y = warpgroup_mma_wait(0, (scores, y))

        values = x.load(SQUARE).to(gl.float32)
        added = (values * vectors.index(3 * stage + 2).load(ACROSS)[None, :]).to(gl.bfloat16)
        y = y * gl.exp2(later) + skip * values
        added = gl.convert_layout(added, gl.DotOperandLayout(0, STATE, 2))
        causal = gl.arange(0, TILE, ACROSS)[None, :] >= gl.arange(0, TILE, DOWN)[:, None]
        scores = gl.where(causal, scores * gl.exp2(later - earlier) * step, 0.0)
        held = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SHARED, scores.to(gl.bfloat16))
        _publish()
        y = warpgroup_mma(x, held, y, is_async=True)
        grown = warpgroup_mma(added, b, state, is_async=True)
        gate = _silu(zs.index(stage).permute((1, 0)).load(SQUARE).to(gl.float32))
        y, state, held = warpgroup_mma_wait(0, (y, grown, held))

        t = gl.arange(0, TILE, gl.SliceLayout(0, STORE))[None, :]
        offsets = t * (HEADS * P) + gl.arange(0, TILE, gl.SliceLayout(1, STORE))[:, None]
        result = gl.convert_layout((y * gate).to(gl.bfloat16), STORE)
        at = out + (start + first) * (HEADS * P) + column
        gl.store(at + offsets, result, t < length - first)
    async_copy.wait_group(0)
    if target >= 0:
        new = pool + (target * HEADS + head) * WIDTH
        slots.store(new, state, source != target, p, n, P, N, WIDTH)
