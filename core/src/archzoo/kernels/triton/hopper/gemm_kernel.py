"""A persistent GEMM, plain or grouped: in 16 bits, in FP8 with scales by row, or on 4-bit weights.

The weight is the left operand, since tensor cores want 64 rows there and a batch may have fewer.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from archzoo.kernels.triton.common import (
    activate,
    activate_gated,
    pdl_trigger,
    pdl_wait,
)
from archzoo.kernels.triton.hopper import four_bit
from archzoo.kernels.triton.hopper.pipeline import allocate_barriers, allocate_stages, wait_for
from archzoo.kernels.triton.matmul.dequant_4bit import MXFP4_SHIFT, permute_inputs


@gluon.constexpr_function
def _mma_layout(tokens: int, outputs: int, bits: int) -> Any:
    """Only 4-bit weights have tiles of 8 tokens, for which `mma.sync` is faster than `wgmma`."""
    if tokens == 8:
        return gl.NVMMADistributedLayout([2, 0], [outputs // 16, 1], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [outputs // 16, 1], [16, tokens, 256 // bits])


@gluon.jit
def _tile_count(ring: gl.tuple, sizes: gl.tuple, table: gl.tensor) -> gl.tensor:
    token_tiles = gl.cdiv(sizes[0], ring[0].shape[1]) if table is None else gl.load(table)
    return token_tiles * gl.cdiv(sizes[1], ring[1].shape[1]) * sizes[3]


@gluon.jit
def _locate(tile: gl.tensor, ring: gl.tuple, sizes: gl.tuple, table: gl.tensor) -> Any:
    """A tile's first token, the end of its tokens, its first output and weight row; its split."""
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    HALVES: gl.constexpr = ring[1].shape[0] // ring[0].shape[0]
    BAND: gl.constexpr = 2048 // BLOCK_M
    count, outputs, _, splits = sizes
    columns, split, tile = gl.cdiv(outputs, BLOCK_N), tile % splits, tile // splits
    if table is None:  # bands of tokens go through the weight together, so that both stay in L2
        first, index = tile // (BAND * columns) * BAND, tile % (BAND * columns)
        height = gl.minimum(gl.cdiv(count, BLOCK_M) - first, BAND)
        output = index // height * BLOCK_N
        place = (first + index % height) * BLOCK_M, count, output, output, split
    else:
        entry, output = table + 1 + 3 * (tile // columns), tile % columns * BLOCK_N
        row = gl.load(entry) * HALVES * outputs + output
        place = gl.load(entry + 1), gl.load(entry + 2), output, row, split
    return place


@gluon.jit
def _load_weight(sources: gl.tuple, ring: gl.tuple, stage: gl.tensor, place: gl.tuple) -> None:
    x, weight = sources
    xs, ws, full, _ = ring
    row, outputs, k_step = place
    HALVES: gl.constexpr = ws.shape[0] // xs.shape[0]
    mbarrier.expect(full.index(stage), x.block_type.nbytes + HALVES * weight.block_type.nbytes)
    for half in gl.static_range(HALVES):
        start = row + half * outputs, k_step * ws.shape[2]
        target = ws.index(stage * HALVES + half)
        tma.async_copy_global_to_shared(weight, start, full.index(stage), target)


@gluon.jit
def _produce(sources: gl.tuple, ring: gl.tuple, sizes: gl.tuple, table: gl.tensor) -> None:
    """Unless routing decides them, weights fill every stage before the previous kernel ends."""
    xs, _, full, empty = ring
    outputs, k_steps = sizes[1], sizes[2]
    STAGES: gl.constexpr = xs.shape[0]
    early = 0
    if table is None:
        early, own = gl.minimum(k_steps, STAGES), _locate(gl.program_id(0), ring, sizes, None)
        for stage in range(early):
            _load_weight(sources, ring, stage, (own[3], outputs, own[4] * k_steps + stage))
    pdl_wait(True)
    step = 0
    for tile in range(gl.program_id(0), _tile_count(ring, sizes, table), gl.num_programs(0)):
        place = _locate(tile, ring, sizes, table)
        for k_step in range(place[4] * k_steps, (place[4] + 1) * k_steps):
            at, start = step % STAGES, (place[0], k_step * xs.shape[2])
            if step >= early:
                wait_for(empty, step - STAGES)
                _load_weight(sources, ring, at, (place[3], outputs, k_step))
            tma.async_copy_global_to_shared(sources[0], start, full.index(at), xs.index(at))
            step += 1


@gluon.jit
def _multiply(sums: gl.tuple, ring: gl.tuple, first: gl.tensor, k_steps: gl.tensor) -> Any:
    """One tile's steps, from the ring's step `first`. Each is issued before the last has ended."""
    xs, ws, full, empty = ring
    STAGES: gl.constexpr = xs.shape[0]
    HALVES: gl.constexpr = len(sums)
    pending = ()
    for half in gl.static_range(HALVES):
        pending += (warpgroup_mma_init(sums[half]),)
    for step in range(first, first + k_steps):
        wait_for(full, step)
        x, issued = xs.index(step % STAGES).permute((1, 0)), ()
        for half in gl.static_range(HALVES):
            w = ws.index(step % STAGES * HALVES + half)
            issued += (warpgroup_mma(w, x, pending[half], is_async=True),)
        pending = ()
        for half in gl.static_range(HALVES):
            pending += (warpgroup_mma_init(warpgroup_mma_wait(HALVES, (issued[half],))),)
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > first)
    done = ()
    for half in gl.static_range(HALVES):
        done += (warpgroup_mma_wait(0, (pending[half],)),)
    mbarrier.arrive(empty.index((first + k_steps - 1) % STAGES))
    return done


@gluon.jit
def _step_4bit(
    sums: gl.tuple, ring: gl.tuple, step: gl.tensor, stored: gl.tuple, SPANS: gl.constexpr
) -> Any:
    xs, ws, full, empty = ring
    stage, codes = step % xs.shape[0], ()
    for half in gl.static_range(len(sums)):
        codes += (ws.index(stage * len(sums) + half),)
    wait_for(full, step)
    sums = four_bit.multiply(sums, codes, xs.index(stage), stored, SPANS)
    mbarrier.arrive(empty.index(stage))
    return sums


@gluon.jit
def _multiply_4bit(
    sums: gl.tuple,
    ring: gl.tuple,
    steps: gl.tuple,
    tables: gl.tuple,
    rows: gl.tuple,
    SIZES: gl.constexpr,
) -> Any:
    """As `_multiply`. Scales are loaded a step ahead.

    A last step of only `TAIL` spans follows the loop: as a branch inside it, `wgmma` faults.
    """
    first, k_steps, first_k = steps
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    TAIL: gl.constexpr = SIZES[2]
    coming = ()
    for half in gl.static_range(len(sums)):
        coming += (four_bit.load_scales(tables, rows[half], first_k, BLOCK_N, SIZES),)
    for step in range(first, first + k_steps - min(TAIL, 1)):
        stored, coming, k = coming, (), first_k + (step + 1 - first) * BLOCK_K
        for half in gl.static_range(len(sums)):
            coming += (four_bit.load_scales(tables, rows[half], k, BLOCK_N, SIZES),)
        sums = _step_4bit(sums, ring, step, stored, BLOCK_K // four_bit.SPAN)
    if TAIL > 0:
        sums = _step_4bit(sums, ring, first + k_steps - 1, coming, TAIL)
    return sums


@gluon.jit
def _epilogue(
    sums: gl.tuple, tensors: gl.tuple, place: gl.tuple, outputs: gl.tensor, OPTIONS: gl.constexpr
) -> None:
    out, bias, x_scales, scales, _, targets, factors = tensors
    first_token, end, first_output, first_row, split = place
    BLOCK_N: gl.constexpr = sums[0].shape[0]
    BLOCK_M: gl.constexpr = sums[0].shape[1]
    MMA: gl.constexpr = sums[0].type.layout
    VECTOR: gl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    LANES: gl.constexpr = [64 // VECTOR, VECTOR // 2]
    STORE: gl.constexpr = gl.BlockedLayout([VECTOR, 1], LANES, [1, BLOCK_N // 16], [0, 1])
    token = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, MMA))[None, :]
    offset = gl.arange(0, BLOCK_N, gl.SliceLayout(1, MMA))[:, None]
    ys, live = (), first_output + offset < outputs
    if x_scales is not None:
        token_scales = gl.load(x_scales + token, token < end, 0.0)
    for half in gl.static_range(len(sums)):
        y, row = sums[half], first_row + half * outputs + offset
        if x_scales is not None:
            y = y * token_scales * gl.load(scales + row, live, 0.0).to(gl.float32)
        elif scales is not None and scales.dtype.element_ty == gl.uint8:
            y *= 2.0**MXFP4_SHIFT
        if bias is not None:
            y += gl.load(bias + row, live & (split == 0), 0.0).to(gl.float32)
        ys += (y,)
    if len(sums) == 2:
        result = activate_gated(ys[0], ys[1], OPTIONS[0], OPTIONS[1], OPTIONS[2])  # type: ignore[misc]
    else:
        result = activate(ys[0], OPTIONS[0])  # type: ignore[misc]
    if factors is not None:
        result *= gl.load(factors + token, token < end, 0.0)
    result = result.to(out.dtype.element_ty)
    if OPTIONS[3]:
        result = gl.permute(permute_inputs(gl.permute(result, (1, 0))), (1, 0))
    m = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, STORE))[None, :]
    n = gl.multiple_of(first_output, 64) + gl.arange(0, BLOCK_N, gl.SliceLayout(1, STORE))[:, None]
    target = split * end + m if targets is None else gl.load(targets + m, m < end, 0)
    stored = gl.convert_layout(result, STORE)
    gl.store(out + target.to(gl.int64) * outputs + n, stored, (m < end) & (n < outputs))


@gluon.jit
def _consume(
    tensors: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    table: gl.tensor,
    OPTIONS: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    outputs, k_steps = sizes[1], sizes[2]
    BLOCK_M: gl.constexpr = ring[0].shape[1]
    BLOCK_N: gl.constexpr = ring[1].shape[1]
    HALVES: gl.constexpr = ring[1].shape[0] // ring[0].shape[0]
    MMA: gl.constexpr = _mma_layout(BLOCK_M, BLOCK_N, ring[0].dtype.primitive_bitwidth)
    pdl_wait(True)
    step = 0
    for tile in range(gl.program_id(0), _tile_count(ring, sizes, table), gl.num_programs(0)):
        place, zeros, rows = _locate(tile, ring, sizes, table), (), ()
        for half in gl.static_range(HALVES):
            zeros += (gl.zeros((BLOCK_N, BLOCK_M), gl.float32, MMA),)
            rows += ((place[3] + half * outputs, outputs - place[2]),)
        if ring[1].dtype == gl.int32:
            tables = tensors[3], tensors[4]
            sums = _multiply_4bit(
                zeros,
                ring,
                (step, k_steps, place[4] * k_steps * ring[0].shape[2]),
                tables,
                rows,
                SIZES,
            )
        else:
            sums = _multiply(zeros, ring, step, k_steps)
        _epilogue(sums, tensors, place, outputs, OPTIONS)
        step += k_steps


@gluon.jit(do_not_specialize=["count", "k_steps"])
def hopper_gemm(
    x: gl.base_value,
    weight: gl.base_value,
    out: gl.tensor,
    bias: gl.tensor,
    x_scales: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    table: gl.tensor,
    targets: gl.tensor,
    factors: gl.tensor,
    count: gl.tensor,
    outputs: gl.tensor,
    k_steps: gl.tensor,
    splits: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    LIMIT: gl.constexpr,
    UP_OFFSET: gl.constexpr,
    PERMUTE: gl.constexpr,
    SIZES: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    OPTIONS: gl.constexpr = FUNCTION, LIMIT, UP_OFFSET, PERMUTE
    pdl_trigger(PDL)
    xs, ws = allocate_stages(x, STAGES), allocate_stages(weight, 2 * STAGES if GATED else STAGES)
    ring = xs, ws, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1)
    sizes = count, gl.to_tensor(outputs), k_steps, gl.to_tensor(splits)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    (out, bias, x_scales, scales, zeros, targets, factors),
                    ring,
                    sizes,
                    table,
                    OPTIONS,
                    SIZES,
                ),
            ),
            (_produce, ((x, weight), ring, sizes, table)),
        ],
        [1],  # the producer's warps and registers
        [40],
    )
