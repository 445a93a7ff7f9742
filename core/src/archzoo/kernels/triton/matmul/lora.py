"""LoRA's two matmuls, one launch each: shrink to the rank, then expand onto the base's result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, LoraUpdate, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate,
    activate_gated,
    is_last,
    pdl_trigger,
    pdl_wait,
    prefetch,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.gemm import Tiling, lora_tile, matmul_tile


@triton.jit(do_not_specialize=["count"])
def _lora_shrink(
    x: tl.tensor,
    weight: tl.tensor,
    foreign: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    count: tl.tensor,
    RANK: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SPLITS: tl.constexpr = triton.cdiv(K, K_PER_SPLIT)
    BLOCKS: tl.constexpr = triton.cdiv(RANK, BLOCK_N)
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    split = tl.program_id(1)
    pdl_trigger(PDL)
    start, first_row = split * K_PER_SPLIT, block * BLOCK_N
    runs = tl.where(tile == 0, tl.minimum(BLOCK_N, RANK - first_row), 0)
    size = tl.minimum(min(K_PER_SPLIT, 1024), K - start)
    prefetch(weight + first_row.to(tl.int64) * K + start, K, runs, size, WARPS, PDL)
    pdl_wait(PDL)

    token = (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = first_row + tl.arange(0, BLOCK_N)
    row, live = tl.minimum(n, RANK - 1).to(tl.int64), token < count
    at, inside = token[:, None] * RANK + n[None, :], live[:, None] & (n < RANK)[None, :]
    if foreign is not None:
        unused = tl.load(foreign + at, inside, True)
    y = matmul_tile(
        x + token * K, None, live, row, start, weight, None, None, K, K, K_PER_SPLIT, BLOCK_K
    )
    last = True
    if SPLITS > 1:
        tl.store(parts + split * count * RANK + at, y, inside)
        last = is_last(counters + tl.program_id(0), SPLITS)
    if last:
        if SPLITS > 1:
            y = tl.zeros_like(y)
            for part in tl.static_range(SPLITS):  # past L1, since other programs wrote them
                y += tl.load(parts + part * count * RANK + at, inside, 0.0, cache_modifier=".cg")
        if foreign is not None:
            y = tl.where(unused, 0.0, y)
        tl.store(out + at, y, inside)


def shrink_tiling(gpu: Gpu, count: int, rank: int, width: int, itemsize: int) -> Tiling:
    """The rank is too small to fill the GPU, so K is split.

    A small batch takes one stage, which leaves shared memory for the next GEMM to start beside it.
    """
    count = min(next_power_of_2(count), 1024)
    block_m, block_n = clamp(count, 16, 64), 32 if count <= 256 else 64
    k_bytes, warps, stages = (512, 8, 1) if count <= 32 else (256, 4, 3)
    block_k = clamp(next_power_of_2(width), 32, k_bytes // itemsize)
    tiles = cdiv(count, block_m) * cdiv(rank, block_n)
    splits = 1 if gpu.batch_invariant or count == 1024 else clamp(gpu.sm_count // tiles, 1, 16)
    return Tiling(block_m, block_n, block_k, splits, warps, stages)


def shrink(gpu: Gpu, x: Tensor, down: Tensor, foreign: Tensor | None) -> Tensor:
    """The last of a tile's programs to finish adds up their partial sums."""
    count, (rank, width) = len(x), down.shape
    block_m, block_n, block_k, splits, warps, stages = shrink_tiling(
        gpu, count, rank, width, x.itemsize
    )
    k_per_split = cdiv(width, block_k * splits) * block_k
    splits = cdiv(width, k_per_split)
    out = x.new_empty(count, rank)
    parts = x.new_empty(splits, count, rank, dtype=torch.float32) if splits > 1 else None
    gpu.launch(
        _lora_shrink,
        (cdiv(count, block_m) * cdiv(rank, block_n), splits),
        *(x, down, foreign, out, parts, gpu.counters, count),
        RANK=rank,
        K=width,
        K_PER_SPLIT=k_per_split,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        WARPS=warps,
        num_warps=warps,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _lora_expand(
    base: tl.tensor,
    low: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * N if GATED else N
    BLOCKS: tl.constexpr = triton.cdiv(N, BLOCK_N)
    tile, first_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_N
    pdl_trigger(PDL)
    runs = tl.where(tile == 0, tl.minimum(BLOCK_N, N - first_row), 0)
    for half in tl.static_range(WIDTH // N):
        first = weight + (half * N + first_row).to(tl.int64) * RANK
        prefetch(first, RANK, runs, min(RANK, 512), WARPS, PDL)
    pdl_wait(PDL)

    token = (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    n = first_row + tl.arange(0, BLOCK_N)
    row, live = tl.minimum(n, N - 1).to(tl.int64), token < count
    inside = live[:, None] & (n < N)[None, :]
    at = base + token[:, None] * WIDTH + n[None, :]
    y = tl.load(at, inside, 0.0) + lora_tile(low, token, live, row, weight, RANK, BLOCK_K)
    if GATED:
        up = tl.load(at + N, inside, 0.0) + lora_tile(
            low, token, live, row + N, weight, RANK, BLOCK_K
        )
        y = activate_gated(y, up, FUNCTION, LIMIT, UP_OFFSET)
    else:
        y = activate(y, FUNCTION)
    tl.store(out + token[:, None] * N + n[None, :], y, inside)


def expand(gpu: Gpu, base: Tensor, update: LoraUpdate, act: Act | None) -> Tensor:
    """`act(base + update)`, after a matmul that cannot take the update itself."""
    count, (rows, rank) = len(base), update.up.shape
    outputs = rows // 2 if act is not None and act.gated else rows
    block_m = clamp(next_power_of_2(count), 16, 64)
    # At 64, a small batch swaps the operands, and the compiler then adds `base` at another point.
    block_n = 32 if gpu.batch_invariant or (count <= 64 and outputs < 64 * gpu.sm_count) else 64
    out = base.new_empty(count, outputs)
    gpu.launch(
        _lora_expand,
        (cdiv(count, block_m) * cdiv(outputs, block_n),),
        *(base, *update, out, count),
        N=outputs,
        RANK=rank,
        **act_options(act),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=clamp(next_power_of_2(rank), 16, 256 // base.itemsize),
        WARPS=4,
        num_stages=3,
    )
    return out
