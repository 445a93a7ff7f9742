"""GEMM for small batches, on tensor cores, where reading the weight is the bottleneck."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, LoraUpdate, Packed, Weight, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate_outputs,
    dot,
    pdl_trigger,
    pdl_wait,
    prefetch,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.dequant import (
    load_codes,
    subtract_zeros,
    weight_arguments,
    within_group,
)
from archzoo.kernels.triton.matmul.dequant_4bit import (
    MXFP4_SHIFT,
    load_groups,
    load_permuted_weights,
    permute_inputs,
)


class Tiling(NamedTuple):
    block_m: int
    """Tokens."""
    block_n: int
    """Weight rows."""
    block_k: int
    splits: int
    """Split-K: the programs that share an output tile."""
    warps: int
    stages: int


def beats_cublas(tokens: int, weight: Weight) -> bool:
    """Whether to use this kernel. The smaller the weight, the more its saved launches count."""
    size = 0 if isinstance(weight, Packed) else weight.numel()  # cuBLAS would need it dequantised
    return tokens <= (256 if size <= 1 << 23 else 128)


def tiling(gpu: Gpu, tokens: int, rows: int, width: int, itemsize: int, split: bool) -> Tiling:
    """For `tokens` times a weight [rows, width].

    The aim is one program for each SM with a deep pipeline, or else two that fit in an SM together.
    """
    tokens, tiles = min(next_power_of_2(tokens), 1024), cdiv(rows, 64)
    if tokens >= 128 and itemsize == 2 and gpu.large_tiles:
        for block_n, stages in (256, 4), (128, 3):
            if cdiv(tokens, 128) * cdiv(rows, block_n) >= 1.5 * gpu.sm_count:
                return Tiling(128, block_n, 64, 1, 8, stages)
    if tokens >= 512 and itemsize == 1:
        return Tiling(64, 128, 128, 1, 4, 3)
    large = 3 * tiles > 2 * gpu.sm_count or (split and rows * width >= 1 << 24)
    block_m = clamp(tokens, 16, 128 if large else 64)
    tiles *= cdiv(tokens, block_m)
    splits = clamp(gpu.sm_count // tiles, 1, cdiv(width, 512)) if split else 1
    narrow = not split and 2.1 * tiles < gpu.sm_count and not gpu.interpreted
    block_n = (16 if block_m == 32 else 32) if narrow else 64
    one_per_sm = tiles <= gpu.sm_count and gpu.large_tiles
    k_bytes = 128 * (2 if one_per_sm else 1) * (2 if block_m <= 32 or narrow else 1)
    shared_bytes = min(gpu.shared_bytes, (200 if one_per_sm else 100) << 10)
    k_bytes, max_stages = (128, 6) if block_m == 128 else (k_bytes, 4)
    stages = clamp(shared_bytes // ((block_n + block_m) * k_bytes), 2, max_stages)
    block_k = clamp(next_power_of_2(width), 32, k_bytes // itemsize)
    return Tiling(block_m, block_n, block_k, splits, 4, stages)


def _for_packed(gpu: Gpu, tile: Tiling, weight: Packed, tokens: int, split: bool) -> Tiling:
    """Dequantising limits the bandwidth that one program reaches, so split K further."""
    rows, width = weight.shape
    if weight.bits == 4:  # fewer rows could not be dequantised in registers
        stages = tile.stages if tile.block_n >= 64 or gpu.large_tiles else min(tile.stages, 3)
        tile = tile._replace(block_n=max(tile.block_n, 64), stages=stages)
    if not split or tokens > 32:
        return tile
    splits = clamp(6 * gpu.sm_count // cdiv(rows, tile.block_n), 1, min(cdiv(width, 512), 8))
    return tile._replace(block_k=min(tile.block_k, 128), splits=splits, stages=3)


def max_block_k(weight: Weight, wanted: int) -> int:
    """The largest `BLOCK_K` for `matmul_tile`. Only a 4-bit tile may span several groups."""
    four_bit = isinstance(weight, Packed) and weight.bits == 4
    return wanted if four_bit else within_group(weight, wanted)


@triton.jit
def matmul_tile(
    tokens: tl.tensor,
    token_scales: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows] in fp32, over `K_PER_SPLIT` columns from `start`. `tokens` are pointers.

    Only `live` tokens are loaded: if padding repeated one of them, all SMs would contend for it.
    FP8 tokens come with pointers to their scales, one for each of the weight's groups.
    """
    # Tensor cores want at least 64 rows on the left, and only the left can come from registers.
    DEQUANT: tl.constexpr = scales is not None and token_scales is None
    SWAP: tl.constexpr = row.shape[0] >= 64 and (tokens.shape[0] < 64 or DEQUANT)
    if SWAP:
        acc = tl.zeros((row.shape[0], tokens.shape[0]), tl.float32)
    else:
        acc = tl.zeros((tokens.shape[0], row.shape[0]), tl.float32)
    EVEN_K: tl.constexpr = K % K_PER_SPLIT == 0
    FOUR_BIT: tl.constexpr = weight.dtype.element_ty == tl.uint8 and K % 32 == 0
    if FOUR_BIT:
        prefetched = load_groups(scales, zeros, row, start, GROUP, K, BLOCK_K)
    for step in range(0, K_PER_SPLIT, BLOCK_K):
        k = tl.multiple_of(start + step, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
        group = tl.minimum((start + step) // GROUP, K // GROUP - 1)
        if not FOUR_BIT:
            w = load_codes(weight, row, start + step, K, BLOCK_K, EVEN_K)
        wanted = live[:, None] if EVEN_K else live[:, None] & (k < K)
        x = tl.load(tokens[:, None] + k, mask=wanted, other=0.0)
        if FOUR_BIT:
            # Scales are too small for the pipeliner, so they are loaded an iteration ahead by hand.
            groups = prefetched
            prefetched = load_groups(scales, zeros, row, start + step + BLOCK_K, GROUP, K, BLOCK_K)
            w = load_permuted_weights(
                weight, row, start + step, groups, K, EVEN_K, zeros is not None, x.dtype
            )
            x = permute_inputs(x)
        elif DEQUANT:
            at = row[:, None] * (K // GROUP) + group
            w = subtract_zeros(w, weight, zeros, at)
            if GROUP < K:
                w *= tl.load(scales + at).to(tl.float32)
            w = w.to(x.dtype)
        if token_scales is not None and GROUP < K:
            of_x = tl.load(token_scales + group, live, 0.0)
            of_w = tl.load(scales + row * (K // GROUP) + group).to(tl.float32)
            if SWAP:
                acc += tl.dot(w, tl.trans(x)) * of_w[:, None] * of_x[None, :]
            else:
                acc += tl.dot(x, tl.trans(w)) * of_x[:, None] * of_w[None, :]
        else:
            if w.dtype == tl.float32 and x.dtype != tl.float32:  # as two terms, for tensor cores
                rest = (w - w.to(x.dtype).to(tl.float32)).to(x.dtype)
                acc = dot(rest, tl.trans(x), acc) if SWAP else dot(x, tl.trans(rest), acc)
                w = w.to(x.dtype)
            acc = dot(w, tl.trans(x), acc) if SWAP else dot(x, tl.trans(w), acc)
    if SWAP:
        acc = tl.trans(acc)
    if FOUR_BIT:
        if scales.dtype.element_ty.is_int() and tokens.dtype.element_ty == tl.bfloat16:
            acc *= 2.0**MXFP4_SHIFT
        if scales.dtype.element_ty == tl.int8:
            acc *= tl.load(zeros + row)[None, :]
    elif scales is not None and GROUP == K:
        acc *= tl.load(scales + row).to(tl.float32)[None, :]
        if token_scales is not None:
            acc *= tl.load(token_scales, live, 0.0)[:, None]
    return acc


@triton.jit
def lora_tile(
    low: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    row: tl.tensor,
    up: tl.tensor,
    RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A tile of `low @ up.T`."""
    PADDED: tl.constexpr = triton.cdiv(RANK, BLOCK_K) * BLOCK_K
    lows = low + token * RANK
    return matmul_tile(lows, None, live, row, 0, up, None, None, RANK, RANK, PADDED, BLOCK_K)


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    lora_up: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    CODES_PER_BYTE: tl.constexpr = 2 if weight.dtype.element_ty == tl.uint8 else 1
    # Grouped ordering: 16 token tiles go through the weight together, so that both stay in L2.
    GROUP_PROGRAMS: tl.constexpr = 16 * triton.cdiv(N, OUTPUTS)
    first_tile = tl.program_id(0) // GROUP_PROGRAMS * 16
    index = tl.program_id(0) % GROUP_PROGRAMS
    split = tl.program_id(1)
    tiles = tl.minimum(tl.cdiv(count, BLOCK_M) - first_tile, 16)
    tile, block = first_tile + index % tiles, index // tiles
    pdl_trigger(PDL)
    start = split * K_PER_SPLIT
    row = weight_rows(block, N, BLOCK_N, GATED).to(tl.int64)
    first = weight + ((block * OUTPUTS).to(tl.int64) * K + start) // CODES_PER_BYTE
    runs = tl.where(tile == 0, tl.minimum(OUTPUTS, N - block * OUTPUTS), 0)
    size = tl.minimum(PREFETCH_K, K - start) // CODES_PER_BYTE
    prefetch(first, K // CODES_PER_BYTE, runs, size, WARPS, PDL)
    if GATED:
        prefetch(first + N * K // CODES_PER_BYTE, K // CODES_PER_BYTE, runs, size, WARPS, PDL)
    if low is not None:
        ups = lora_up + (block * OUTPUTS).to(tl.int64) * RANK
        for half in tl.static_range(BLOCK_N // OUTPUTS):
            prefetch(ups + half * N * RANK, RANK, runs * (split == 0), min(RANK, 512), WARPS, PDL)
    if bias is not None:
        biases = tl.load(bias + row, mask=split == 0, other=0.0).to(tl.float32)
    pdl_wait(PDL)

    token = (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    y = matmul_tile(
        x + token * K,
        None if x_scales is None else x_scales + token * (K // GROUP),
        token < count,
        row,
        start,
        weight,
        scales,
        zeros,
        GROUP,
        K,
        K_PER_SPLIT,
        BLOCK_K,
    )
    if low is not None:  # noqa: SIM102
        if split == 0:
            y += lora_tile(low, token, token < count, row, lora_up, RANK, min(BLOCK_K, 128))
    if bias is not None:
        y += biases[None, :]
    result = activate_outputs(y, FUNCTION, GATED, LIMIT, UP_OFFSET)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    target = out + (split * count + token[:, None]) * N + n
    tl.store(target, result, mask=(token[:, None] < count) & (n < N))


def gemm(
    gpu: Gpu,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    act: Act | None = None,
    dtype: torch.dtype | None = None,
    split: bool = False,
    x_scales: Tensor | None = None,
    update: LoraUpdate | None = None,
) -> Tensor:
    """[parts, tokens, out]. With `split`, there may be several split-K partial sums, in fp32."""
    count, (rows, width) = len(x), weight.shape
    outputs = rows // 2 if act is not None and act.gated else rows
    itemsize = max(x.itemsize, weight.itemsize if isinstance(weight, Tensor) else 1)
    tile = tiling(gpu, count, rows, width, itemsize, split)
    if isinstance(weight, Packed) and x_scales is None:
        tile = _for_packed(gpu, tile, weight, count, split)
    block_k = max_block_k(weight, tile.block_k)
    k_per_split = cdiv(width, block_k * tile.splits) * block_k
    splits = cdiv(width, k_per_split)
    out = x.new_empty(splits, count, outputs, dtype=torch.float32 if splits > 1 else dtype)
    gpu.launch(
        _gemm,
        (cdiv(count, tile.block_m) * cdiv(rows, tile.block_n), splits),
        *(x, x_scales, out, bias, count),
        *update or (None, None),
        *weight_arguments(weight),
        RANK=update and update.up.shape[1],
        N=outputs,
        K=width,
        K_PER_SPLIT=k_per_split,
        **act_options(act),
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=block_k,
        PREFETCH_K=min(512, k_per_split),
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
