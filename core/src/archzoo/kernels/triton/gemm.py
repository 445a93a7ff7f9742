"""A few rows times a matrix, on tensor cores, at the speed of reading the matrix."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act
from archzoo.kernels.triton.card import Card, blocks, clamp, power_of_two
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


class Tiling(NamedTuple):
    tokens: int
    rows: int
    """Weight rows that a program owns."""
    chunk: int
    splits: int
    """Programs that share those rows, each taking a stretch of the columns."""
    warps: int
    stages: int


def beats_library(tokens: int, weight: Tensor) -> bool:
    """The smaller the matrix, the more a launch costs beside it, and the longer fusion pays."""
    size = weight.numel()
    return tokens <= (256 if size <= 1 << 23 else 128 if size <= 1 << 25 else 64)


def tiling(card: Card, tokens: int, rows: int, width: int, item: int, split: bool) -> Tiling:
    """For `tokens` times a weight [rows, width] with `item` bytes an element.

    The aim is one program for each processor with a deep pipeline, or else two that fit together.
    """
    tokens, tiles = power_of_two(tokens), blocks(rows, 64)
    roomy = 3 * tiles > 2 * card.processors or width >= 4 * rows
    tile_tokens = clamp(tokens, 16, 128 if roomy else 64)
    tiles *= blocks(tokens, tile_tokens)
    splits = clamp(card.processors // tiles, 1, blocks(width, 512)) if split else 1
    narrow = not split and 2.1 * tiles < card.processors and card.compiles
    tile_rows = (16 if tile_tokens == 32 else 32) if narrow else 64
    alone = tiles <= card.processors and card.hopper
    chunk_bytes = 128 * (2 if alone else 1) * (2 if tile_tokens <= 32 or narrow else 1)
    room = min(card.shared_bytes, (200 if alone else 100) << 10)
    stages = clamp(room // ((tile_rows + tile_tokens) * chunk_bytes), 2, 4)
    chunk = clamp(power_of_two(width), 16, chunk_bytes // item)
    return Tiling(tile_tokens, tile_rows, chunk, splits, 4, stages)


@triton.jit
def multiply(
    tokens: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    CHUNK: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows] in fp32, over `LENGTH` columns from `start`, given the pointers to each.

    Tensor cores want at least 64 rows on the left; with few tokens, `SWAP` puts the weight there.
    """
    if SWAP:
        total = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    else:
        total = tl.zeros((tokens.shape[0], rows.shape[0]), tl.float32)
    for step in range(0, LENGTH, CHUNK):
        k = tl.multiple_of(start + step, CHUNK) + tl.arange(0, CHUNK)[None, :]
        if K % LENGTH == 0:
            w = tl.load(rows[:, None] + k)
            x = tl.load(tokens[:, None] + k)
        else:
            w = tl.load(rows[:, None] + k, mask=k < K, other=0.0)
            x = tl.load(tokens[:, None] + k, mask=k < K, other=0.0)
        total = dot(w, tl.trans(x), total) if SWAP else dot(x, tl.trans(w), total)
    if SWAP:
        total = tl.trans(total)
    return total


@triton.jit
def finish(
    y: tl.tensor,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tl.tensor:
    """Activate a tile whose columns follow `weight_rows`."""
    if GATED:
        first, second = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = gate(first, second, FUNCTION, LIMIT, UP_OFFSET)
    else:
        result = activate(y, FUNCTION)
    return result


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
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
    tiles = tl.cdiv(count, TOKENS)
    tile, block, split = tl.program_id(0) % tiles, tl.program_id(0) // tiles, tl.program_id(1)
    signal(HOPPER)
    start = split * LENGTH
    row = weight_rows(block, N, ROWS, GATED)
    first = weight + (block * OUTPUTS).to(tl.int64) * K + start
    runs = tl.where(tile == 0, tl.minimum(OUTPUTS, N - block * OUTPUTS), 0)
    size = tl.minimum(AHEAD, K - start)
    prefetch(first, K, runs, size, WARPS, HOPPER)
    if GATED:
        prefetch(first + N * K, K, runs, size, WARPS, HOPPER)
    if bias is not None:
        biases = tl.load(bias + row, mask=split == 0, other=0.0).to(tl.float32)
    wait(HOPPER)

    token = tile * TOKENS + tl.arange(0, TOKENS)
    tokens = x + tl.minimum(token, count - 1) * K
    rows = weight + row.to(tl.int64) * K
    y = multiply(tokens, rows, start, K, LENGTH, CHUNK, TOKENS < 64 and ROWS >= 64)
    if bias is not None:
        y += biases[None, :]
    result = finish(y, FUNCTION, GATED, LIMIT, UP_OFFSET)
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    target = out + (split * count + token[:, None]) * N + n
    tl.store(target, result, mask=(token[:, None] < count) & (n < N))


def gemm(
    card: Card,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    act: Act | None = None,
    dtype: torch.dtype | None = None,
    split: bool = False,
) -> Tensor:
    """[parts, tokens, out]. With `split` there may be several parts, in fp32, left to be summed."""
    count, (rows, width) = len(x), weight.shape
    outputs = rows // 2 if act is not None and act.gated else rows
    tile = tiling(card, count, rows, width, x.itemsize, split)
    length = blocks(width, tile.chunk * tile.splits) * tile.chunk
    splits = blocks(width, length)
    out = x.new_empty(splits, count, outputs, dtype=torch.float32 if splits > 1 else dtype)
    card.launch(
        _gemm,
        (blocks(count, tile.tokens) * blocks(rows, tile.rows), splits),
        *(x, weight, out, bias, count),
        N=outputs,
        K=width,
        LENGTH=length,
        **act_options(act),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        CHUNK=tile.chunk,
        AHEAD=min(512, length),
        WARPS=tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
