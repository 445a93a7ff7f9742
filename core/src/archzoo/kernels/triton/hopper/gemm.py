"""Which matmuls the persistent GEMM takes, with which tiles, and launching it."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.kernels.specs import Act, Packed, Weight, cdiv
from archzoo.kernels.triton.common import act_options
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.hopper import four_bit, pipeline
from archzoo.kernels.triton.hopper.gemm_kernel import hopper_gemm
from archzoo.kernels.triton.matmul.dequant import weight_arguments


def serves(x: Tensor, weight: Weight, act: Act | None) -> bool:
    """Whether it can take this matmul, and beats both the portable kernel and cuBLAS."""
    if not pipeline.takes(x):
        return False
    if isinstance(weight, Packed):
        if weight.bits == 4:
            return len(x) <= 256 and four_bit.takes(weight, x.dtype)
        return x.itemsize == 1 and weight.group == x.shape[1] and pipeline.takes(weight.codes)
    gated = act is not None and act.gated
    # Ungated, fusing pays only for a cheap function: with GELU it loses to cuBLAS and a kernel.
    cheap = act is not None and act.function == "relu2" and len(x) >= 1024
    # From 129 to 512 rows it wins alone, but loses to cuBLAS once the GPU is at its power limit.
    medium = len(x) <= 128 and weight.numel() > 1 << 23
    return (medium or cheap or (gated and len(x) > 512)) and pipeline.takes(weight)


class Grouping(NamedTuple):
    """For a stack of weights, and tokens that are sorted by expert."""

    table: Tensor | None = None
    """The number of token tiles, and then each one's expert, first token and expert's last + 1."""
    targets: Tensor | None = None
    """Each token's row of the result, if not its own."""
    factors: Tensor | None = None
    """What each token's result is multiplied by."""


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    """Outputs. A gated one takes two of the weight's rows."""
    block_k: int
    stage_bytes: int
    splits: int = 1
    programs: int = 1
    """For each SM."""

    def stages(self, out: torch.dtype) -> int:
        """The rest of the 227 KB is for the epilogue, which takes up to 32 KB to transpose fp32."""
        if self.programs > 1:
            epilogue = self.block_m * self.block_n * out.itemsize
            return ((228 << 10) // self.programs - 2048 - epilogue) // self.stage_bytes
        return min(((194 if out == torch.float32 else 200) << 10) // self.stage_bytes, 8)

    @property
    def registers(self) -> int | None:
        """For each thread at the launch, with the producer's warpgroup."""
        threads = self.programs * (2 * self.block_n + 128)
        return None if self.programs == 1 else 65536 // threads // 8 * 8


def tiling_for(block_m: int, block_n: int, halves: int, weight: Weight) -> Tiling:
    bits, rows = weight.bits if isinstance(weight, Packed) else 16, block_n * halves
    if bits == 4:
        block_k, x_bits = 256 if block_m <= 32 else 128, 16
    else:
        block_k, x_bits = (2048 if block_m + rows <= 160 else 1024) // bits, bits
    return Tiling(block_m, block_n, block_k, block_k * (block_m * x_bits + rows * bits) // 8)


def tiling(gpu: Gpu, tokens: int, halves: int, weight: Weight, split: bool) -> Tiling:
    """A tile takes time in proportion to the rows that it reads from L2, or dequantises."""
    tokens, (rows, width) = min(next_power_of_2(tokens), 1024), weight.shape
    outputs, most_splits = rows // halves, clamp(width // 512, 1, 4) if split else 1
    packed = isinstance(weight, Packed) and weight.bits == 4
    if packed and tokens <= 32:  # a second program on an SM hides the latency of dequantising
        tile, tiles = tiling_for(max(tokens, 8), 64, halves, weight), cdiv(outputs, 64)
        splits = clamp(2 * gpu.sm_count // tiles, 1, most_splits)
        return tile._replace(splits=splits, programs=1 + (tiles * splits > gpu.sm_count))
    tokens, block_n = max(tokens, 16), 128 if packed or tokens == 128 else 64
    splits = min(gpu.sm_count // cdiv(outputs, block_n), most_splits)
    if splits > 1 and tokens <= (64 if packed else 128):
        return tiling_for(tokens, block_n, 1, weight)._replace(splits=splits)
    hbm_bound, tallest = (0, 128) if packed else (3.4 * rows / gpu.sm_count, 256 // halves)

    def cost(tile: tuple[int, int]) -> tuple[float, int, int]:
        m, n = tile
        waves = cdiv(cdiv(tokens, m) * cdiv(outputs, n), gpu.sm_count)
        return max(waves * (m + n * halves), hbm_bound), -m, n

    heights = [m for m in (16, 32, 64, 128, 256) if m <= min(tokens, tallest)]
    m, n = (heights[-1], 128) if tokens == 1024 else min(product(heights, (64, 128)), key=cost)
    return tiling_for(m, n, halves, weight)


def launch(
    gpu: Gpu,
    tile: Tiling,
    out: Tensor,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    act: Act | None,
    x_scales: Tensor | None = None,
    grouping: Grouping = Grouping(),  # noqa: B008
    permute: bool = False,
    overlap: bool = True,
) -> None:
    """For a 4-bit weight, `x` is permuted already. With `permute`, `out` will be too.

    The kernel loads weights before its PDL wait, so one that this step wrote needs `overlap=False`.
    """
    (count, width), outputs = x.shape, out.shape[-1]
    matrix, scales, zeros, group = weight_arguments(weight)
    matrix, block_k, sizes = matrix.flatten(0, -2), tile.block_k, None
    if matrix.dtype == torch.uint8:
        tail = width % block_k // four_bit.SPAN.value if tile.splits == 1 else 0
        matrix, block_k, sizes = matrix.view(torch.int32), block_k // 8, (width, group, tail)
    token_tiles = cdiv(count, tile.block_m) if grouping.table is None else len(grouping.table) // 3
    programs = tile.programs * gpu.sm_count
    gpu.launch(
        hopper_gemm,
        (min(token_tiles * cdiv(outputs, tile.block_n) * tile.splits, programs),),
        pipeline.descriptor(x, tile.block_m, tile.block_k),
        pipeline.descriptor(matrix, tile.block_n, block_k),
        *(out, bias, x_scales, scales, zeros, *grouping, count, outputs),
        *(cdiv(width, tile.block_k * tile.splits), tile.splits),
        **act_options(act),
        PERMUTE=permute,
        SIZES=sizes,
        STAGES=tile.stages(out.dtype),
        num_warps=tile.block_n // 16,
        maxnreg=tile.registers,
        launch_pdl=overlap,
    )


def gemm(
    gpu: Gpu,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Weight,
    bias: Tensor | None,
    act: Act | None,
    dtype: torch.dtype,
    split: bool,
    overlap: bool = True,
) -> Tensor:
    """As `matmul.gemm.gemm`."""
    halves = 2 if act is not None and act.gated else 1
    tile = tiling(gpu, len(x), halves, weight, split)
    dtype = torch.float32 if tile.splits > 1 else dtype
    out = x.new_empty(tile.splits, len(x), weight.shape[0] // halves, dtype=dtype)
    if isinstance(weight, Packed) and weight.bits == 4:
        x = four_bit.permuted(gpu, x)
    launch(gpu, tile, out, x, weight, bias, act, x_scales, overlap=overlap)
    return out
