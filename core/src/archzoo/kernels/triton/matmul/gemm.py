"""A few rows times a matrix, on tensor cores, at the speed of reading the matrix."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Packed, Weight, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate,
    dot,
    gate,
    prefetch,
    signal,
    wait,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.matmul.dequant import (
    centered,
    load_codes,
    longest_chunk,
    weight_arguments,
)
from archzoo.kernels.triton.matmul.dequant_4bit import (
    SUNK,
    dealt_inputs,
    dealt_weights,
    load_groups,
)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    """Weight rows that a program owns."""
    chunk: int
    splits: int
    """Programs that share those rows, each taking a stretch of the columns."""
    warps: int
    stages: int


def beats_library(tokens: int, weight: Weight) -> bool:
    """The smaller the matrix, the more a launch costs beside it, and the longer fusion pays."""
    size = 0 if isinstance(weight, Packed) else weight.numel()  # the library needs it unpacked
    return tokens <= (256 if size <= 1 << 23 else 128)


def tiling(gpu: Gpu, tokens: int, rows: int, width: int, item: int, split: bool) -> Tiling:
    """For `tokens` times a weight [rows, width] with `item` bytes an element.

    The aim is one program for each processor with a deep pipeline, or else two that fit together.
    """
    tokens, tiles = min(power_of_two(tokens), 1024), cdiv(rows, 64)
    if tokens >= 128 and item == 2 and gpu.large_tiles:
        for tile_rows, stages in (256, 4), (128, 3):
            if cdiv(tokens, 128) * cdiv(rows, tile_rows) >= 1.5 * gpu.sm_count:
                return Tiling(128, tile_rows, 64, 1, 8, stages)
    roomy = 3 * tiles > 2 * gpu.sm_count or (split and rows * width >= 1 << 24)
    tile_tokens = clamp(tokens, 16, 128 if roomy else 64)
    tiles *= cdiv(tokens, tile_tokens)
    splits = clamp(gpu.sm_count // tiles, 1, cdiv(width, 512)) if split else 1
    narrow = not split and 2.1 * tiles < gpu.sm_count and not gpu.interpreted
    tile_rows = (16 if tile_tokens == 32 else 32) if narrow else 64
    alone = tiles <= gpu.sm_count and gpu.large_tiles
    chunk_bytes = 128 * (2 if alone else 1) * (2 if tile_tokens <= 32 or narrow else 1)
    room = min(gpu.shared_bytes, (200 if alone else 100) << 10)
    chunk_bytes, deepest = (128, 6) if tile_tokens == 128 else (chunk_bytes, 4)
    stages = clamp(room // ((tile_rows + tile_tokens) * chunk_bytes), 2, deepest)
    chunk = clamp(power_of_two(width), 32, chunk_bytes // item)
    return Tiling(tile_tokens, tile_rows, chunk, splits, 4, stages)


def _for_packed(gpu: Gpu, tile: Tiling, weight: Packed, tokens: int, split: bool) -> Tiling:
    """Unpacking keeps a program from drawing its share of the bandwidth, so many work at once."""
    rows, width = weight.shape
    if weight.bits == 4:  # with fewer rows, they cannot be unpacked in place
        stages = tile.stages if tile.rows >= 64 or gpu.large_tiles else min(tile.stages, 3)
        tile = tile._replace(rows=max(tile.rows, 64), stages=stages)
    if not split or tokens > 32:
        return tile
    splits = clamp(6 * gpu.sm_count // cdiv(rows, tile.rows), 1, min(cdiv(width, 512), 8))
    return tile._replace(chunk=min(tile.chunk, 128), splits=splits, stages=3)


def chunk_for(weight: Weight, wanted: int) -> int:
    """The longest chunk that `multiply` takes. Only one of 4-bit codes may span several groups."""
    nibbles = isinstance(weight, Packed) and weight.bits == 4
    return wanted if nibbles else longest_chunk(weight, wanted)


@triton.jit
def multiply(
    tokens: tl.tensor,
    real: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows] in fp32, over `LENGTH` columns from `start`. `tokens` points at each one.

    Only `real` tokens are read: were the rest to repeat one, all processors would queue for it.
    """
    # Tensor cores want at least 64 rows on the left, and only the left can come from registers.
    SWAP: tl.constexpr = row.shape[0] >= 64 and (tokens.shape[0] < 64 or scales is not None)
    if SWAP:
        total = tl.zeros((row.shape[0], tokens.shape[0]), tl.float32)
    else:
        total = tl.zeros((tokens.shape[0], row.shape[0]), tl.float32)
    WHOLE: tl.constexpr = K % LENGTH == 0
    NIBBLES: tl.constexpr = weight.dtype.element_ty == tl.uint8 and K % 32 == 0
    if NIBBLES:
        coming = load_groups(scales, zeros, row, start, GROUP, K, CHUNK)
    for step in range(0, LENGTH, CHUNK):
        k = tl.multiple_of(start + step, CHUNK) + tl.arange(0, CHUNK)[None, :]
        if not NIBBLES:
            w = load_codes(weight, row, start + step, K, CHUNK, WHOLE)
        wanted = real[:, None] if WHOLE else real[:, None] & (k < K)
        x = tl.load(tokens[:, None] + k, mask=wanted, other=0.0)
        if NIBBLES:
            # Scales are too small for the pipeliner, so they are fetched a step ahead by hand.
            groups = coming
            coming = load_groups(scales, zeros, row, start + step + CHUNK, GROUP, K, CHUNK)
            w = dealt_weights(
                weight, row, start + step, groups, K, WHOLE, zeros is not None, x.dtype
            )
            x = dealt_inputs(x)
        elif scales is not None:
            at = row[:, None] * (K // GROUP) + tl.minimum((start + step) // GROUP, K // GROUP - 1)
            w = centered(w, weight, zeros, at)
            if GROUP < K:
                w *= tl.load(scales + at).to(tl.float32)
            w = w.to(x.dtype)
        total = dot(w, tl.trans(x), total) if SWAP else dot(x, tl.trans(w), total)
    if SWAP:
        total = tl.trans(total)
    if NIBBLES:
        if scales.dtype.element_ty == tl.uint8 and tokens.dtype.element_ty == tl.bfloat16:
            total *= 2.0**SUNK
    elif scales is not None and GROUP == K:
        total *= tl.load(scales + row).to(tl.float32)[None, :]
    return total


@triton.jit
def finish(
    y: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Activate a vector or a tile whose last axis follows `weight_rows`."""
    if GATED:
        if len(y.shape) == 1:
            first, second = tl.split(tl.reshape(y, (y.shape[0] // 2, 2)))
        else:
            first, second = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = gate(first, second, FUNCTION, LIMIT, UP_OFFSET)
    else:
        result = activate(y, FUNCTION)
    return result


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    AHEAD: tl.constexpr,
    WARPS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    PER: tl.constexpr = 2 if weight.dtype.element_ty == tl.uint8 else 1
    # Bands of 16 token tiles go through the weight together, so that both stay in L2.
    BAND: tl.constexpr = 16 * ((N + OUTPUTS - 1) // OUTPUTS)
    band, index, split = tl.program_id(0) // BAND * 16, tl.program_id(0) % BAND, tl.program_id(1)
    tiles = tl.minimum(tl.cdiv(count, TOKENS) - band, 16)
    tile, block = band + index % tiles, index // tiles
    signal(HOPPER)
    start = split * LENGTH
    row = weight_rows(block, N, ROWS, GATED).to(tl.int64)
    first = weight + ((block * OUTPUTS).to(tl.int64) * K + start) // PER
    runs = tl.where(tile == 0, tl.minimum(OUTPUTS, N - block * OUTPUTS), 0)
    size = tl.minimum(AHEAD, K - start) // PER
    prefetch(first, K // PER, runs, size, WARPS, HOPPER)
    if GATED:
        prefetch(first + N * K // PER, K // PER, runs, size, WARPS, HOPPER)
    if bias is not None:
        biases = tl.load(bias + row, mask=split == 0, other=0.0).to(tl.float32)
    wait(HOPPER)

    token = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    y = multiply(
        x + token * K, token < count, row, start, weight, scales, zeros, GROUP, K, LENGTH, CHUNK
    )
    if bias is not None:
        y += biases[None, :]
    result = finish(y, FUNCTION, GATED, LIMIT, UP_OFFSET)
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
) -> Tensor:
    """[parts, tokens, out]. With `split` there may be several parts, in fp32, left to be summed."""
    count, (rows, width) = len(x), weight.shape
    outputs = rows // 2 if act is not None and act.gated else rows
    tile = tiling(gpu, count, rows, width, x.itemsize, split)
    if isinstance(weight, Packed):
        tile = _for_packed(gpu, tile, weight, count, split)
    chunk = chunk_for(weight, tile.chunk)
    length = cdiv(width, chunk * tile.splits) * chunk
    splits = cdiv(width, length)
    out = x.new_empty(splits, count, outputs, dtype=torch.float32 if splits > 1 else dtype)
    gpu.launch(
        _gemm,
        (cdiv(count, tile.tokens) * cdiv(rows, tile.rows), splits),
        *(x, out, bias, count),
        *weight_arguments(weight),
        N=outputs,
        K=width,
        LENGTH=length,
        **act_options(act),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        CHUNK=chunk,
        AHEAD=min(512, length),
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
