"""A persistent GEMM in 16 bits, or in FP8 with a scale for each token and each weight row.

The weight is the left operand, since tensor cores want 64 rows there and a batch may have fewer.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from archzoo.kernels.specs import Act, Packed, Weight, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate,
    activate_gated,
    pdl_trigger,
    pdl_wait,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.hopper import pipeline
from archzoo.kernels.triton.hopper.pipeline import allocate_barriers, allocate_stages, wait_for


def serves(x: Tensor, weight: Weight, act: Act | None) -> bool:
    """In 16 bits, where it beats both the portable kernel and cuBLAS."""
    if isinstance(weight, Packed):
        return x.itemsize == 1 and weight.group == x.shape[1] and pipeline.takes(x, weight.codes)
    gated = act is not None and act.gated
    medium = (32 if gated else 64) < len(x) <= 256 and weight.numel() > 1 << 23
    return (medium or (gated and len(x) > 512)) and pipeline.takes(x, weight)


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    """Outputs. A gated one takes two of the weight's rows."""
    k_bytes: int
    stages: int


def tiling(gpu: Gpu, tokens: int, outputs: int, halves: int) -> Tiling:
    """A tile takes time in proportion to the rows that it reads from L2."""
    tokens = clamp(next_power_of_2(tokens), 16, 1024)
    hbm_bound = 3.4 * outputs * halves / gpu.sm_count

    def cost(tile: tuple[int, int]) -> tuple[float, int, int]:
        m, n = tile
        waves = cdiv(cdiv(tokens, m) * cdiv(outputs, n), gpu.sm_count)
        return max(waves * (m + n * halves), hbm_bound), -m, n

    heights = [m for m in (16, 32, 64, 128, 256) if m <= min(tokens, 256 // halves)]
    m, n = (heights[-1], 128) if tokens == 1024 else min(product(heights, (64, 128)), key=cost)
    k_bytes = 256 if m + n * halves <= 160 else 128
    return Tiling(m, n, k_bytes, min((200 << 10) // (k_bytes * (m + n * halves)), 8))


@gluon.jit
def _corner(tile: gl.tensor, ring: gl.tuple, sizes: gl.tuple) -> Any:
    """A tile's first token and output. Bands of tokens go through the weight together, in L2."""
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    BAND: gl.constexpr = 2048 // BLOCK_M
    per_band = BAND * gl.cdiv(sizes[1], BLOCK_N)
    first, index = tile // per_band * BAND, tile % per_band
    height = gl.minimum(gl.cdiv(sizes[0], BLOCK_M) - first, BAND)
    return (first + index % height) * BLOCK_M, index // height * BLOCK_N


@gluon.jit
def _load_weight(sources: gl.tuple, ring: gl.tuple, stage: gl.tensor, place: gl.tuple) -> None:
    x, weight = sources
    xs, ws, full, _ = ring
    output, outputs, k = place
    HALVES: gl.constexpr = ws.shape[0] // xs.shape[0]
    mbarrier.expect(full.index(stage), x.block_type.nbytes + HALVES * weight.block_type.nbytes)
    for half in gl.static_range(HALVES):
        start, target = (output + half * outputs, k), ws.index(stage * HALVES + half)
        tma.async_copy_global_to_shared(weight, start, full.index(stage), target)


@gluon.jit
def _produce(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple) -> None:
    """Every stage's weights are on their way before the previous kernel has ended."""
    xs, _, full, empty = ring
    _, outputs, k_steps, tiles = sizes
    STAGES: gl.constexpr = xs.shape[0]
    BLOCK_K: gl.constexpr = xs.shape[2]
    early, first_output = gl.minimum(k_steps, STAGES), _corner(gl.program_id(0), ring, sizes)[1]
    for stage in range(early):
        _load_weight(sources, ring, stage, (first_output, outputs, stage * BLOCK_K))
    pdl_wait(True)
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        token, output = _corner(tile, ring, sizes)
        for k in range(0, k_steps * BLOCK_K, BLOCK_K):
            at = step % STAGES
            if step >= early:
                wait_for(empty, step - STAGES)
                _load_weight(sources, ring, at, (output, outputs, k))
            tma.async_copy_global_to_shared(sources[0], (token, k), full.index(at), xs.index(at))
            step += 1


@gluon.jit
def _per_output(values: gl.tensor, row: gl.tensor, live: gl.tensor) -> gl.tensor:
    return gl.load(values + row, live, 0.0).to(gl.float32)[:, None]


@gluon.jit
def _consume(tensors: gl.tuple, ring: gl.tuple, sizes: gl.tuple, ACT: gl.constexpr) -> None:
    out, bias, x_scales, scales = tensors
    xs, ws, full, empty = ring
    count, outputs, k_steps, tiles = sizes
    STAGES: gl.constexpr = xs.shape[0]
    BLOCK_M: gl.constexpr = xs.shape[1]
    BLOCK_N: gl.constexpr = ws.shape[1]
    HALVES: gl.constexpr = ws.shape[0] // STAGES
    WARPS: gl.constexpr = BLOCK_N // 16
    INSTRUCTION: gl.constexpr = [16, BLOCK_M, 256 // xs.dtype.primitive_bitwidth]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], INSTRUCTION)
    VECTOR: gl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    STORE: gl.constexpr = gl.BlockedLayout(
        [VECTOR, 1], [64 // VECTOR, VECTOR // 2], [1, WARPS], [0, 1]
    )
    pdl_wait(True)
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_token, first_output = _corner(tile, ring, sizes)
        pending = ()
        for _ in gl.static_range(HALVES):
            pending += (warpgroup_mma_init(gl.zeros((BLOCK_N, BLOCK_M), gl.float32, MMA)),)
        for k_step in range(k_steps):
            wait_for(full, step)
            x, issued = xs.index(step % STAGES).permute((1, 0)), ()
            for half in gl.static_range(HALVES):
                w = ws.index(step % STAGES * HALVES + half)
                issued += (warpgroup_mma(w, x, pending[half], is_async=True),)
            pending = ()
            for half in gl.static_range(HALVES):  # only the previous step's have finished
                pending += (warpgroup_mma_init(warpgroup_mma_wait(HALVES, (issued[half],))),)
            mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=k_step > 0)
            step += 1
        sums = ()
        for half in gl.static_range(HALVES):
            sums += (warpgroup_mma_wait(0, (pending[half],)),)
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES))

        token = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA))
        output = first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, MMA))
        if x_scales is not None:
            token_scales = gl.load(x_scales + token, token < count, 0.0)[None, :]
        ys = ()
        for half in gl.static_range(HALVES):
            y, row = sums[half], half * outputs + output
            if x_scales is not None:
                y = y * token_scales * _per_output(scales, row, output < outputs)
            if bias is not None:
                y += _per_output(bias, row, output < outputs)
            ys += (y,)
        if HALVES == 2:
            result = activate_gated(ys[0], ys[1], ACT[0], ACT[1], ACT[2])  # type: ignore[misc]
        else:
            result = activate(ys[0], ACT[0])  # type: ignore[misc]
        m = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, STORE))[None, :]
        n = first_output + gl.arange(0, BLOCK_N, gl.SliceLayout(1, STORE))[:, None]
        stored = gl.convert_layout(result.to(out.dtype.element_ty), STORE)
        gl.store(out + m.to(gl.int64) * outputs + n, stored, (m < count) & (n < outputs))


@gluon.jit(do_not_specialize=["count", "k_steps", "tiles"])
def _hopper_gemm(
    x: gl.base_value,
    weight: gl.base_value,
    out: gl.tensor,
    bias: gl.tensor,
    x_scales: gl.tensor,
    scales: gl.tensor,
    count: gl.tensor,
    outputs: gl.tensor,
    k_steps: gl.tensor,
    tiles: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    LIMIT: gl.constexpr,
    UP_OFFSET: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_trigger(PDL)
    xs, ws = allocate_stages(x, STAGES), allocate_stages(weight, 2 * STAGES if GATED else STAGES)
    ring = xs, ws, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1)
    sizes = count, gl.to_tensor(outputs), k_steps, tiles
    gl.warp_specialize(
        [
            (_consume, ((out, bias, x_scales, scales), ring, sizes, (FUNCTION, LIMIT, UP_OFFSET))),
            (_produce, ((x, weight), ring, sizes)),
        ],
        [1],  # the producer's warps and registers
        [40],
    )


def gemm(
    gpu: Gpu,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Weight,
    bias: Tensor | None,
    act: Act | None,
    dtype: torch.dtype,
) -> Tensor:
    matrix, scales = (weight.codes, weight.scales) if isinstance(weight, Packed) else (weight, None)
    (count, width), halves = x.shape, 2 if act is not None and act.gated else 1
    outputs = len(matrix) // halves
    tile = tiling(gpu, count, outputs, halves)
    block_k, tiles = (
        tile.k_bytes // x.itemsize,
        cdiv(count, tile.block_m) * cdiv(outputs, tile.block_n),
    )
    out = x.new_empty(count, outputs, dtype=dtype)
    gpu.launch(
        _hopper_gemm,
        (min(tiles, gpu.sm_count),),
        pipeline.descriptor(x, tile.block_m, block_k),
        pipeline.descriptor(matrix, tile.block_n, block_k),
        *(out, bias, x_scales, scales, count, outputs, cdiv(width, block_k), tiles),
        **act_options(act),
        STAGES=tile.stages,
        num_warps=tile.block_n // 16,
    )
    return out
