"""Fused MoE for several tokens: group the tokens by expert, then two grouped GEMMs."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Packed, PartialRouting, Routing, Weight, cdiv
from archzoo.kernels.triton.common import (
    act_options,
    activate_outputs,
    pdl_trigger,
    pdl_wait,
    weight_rows,
)
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.matmul.dequant import weight_arguments
from archzoo.kernels.triton.matmul.fp8_inputs import quantise
from archzoo.kernels.triton.matmul.gemm import Tiling, matmul_tile, max_block_k


@triton.jit(do_not_specialize=["rows"])
def _group_by_expert(
    ids: tl.tensor,
    sorted_pairs: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """List each expert's (row, choice) pairs, as `row * TOP_K + choice`."""
    pdl_trigger(PDL)
    pdl_wait(PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * TOP_K, 1024):
        pair = start + tl.arange(0, 1024)
        chosen = tl.load(ids + pair, mask=pair < rows * TOP_K, other=-1) == expert
        slot = count + tl.cumsum(chosen.to(tl.int32)) - 1
        tl.store(sorted_pairs + expert * rows + slot, pair, mask=chosen & (slot < rows))
        count += tl.sum(chosen.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, rows))


def group_by_expert(gpu: Gpu, routing: Routing, experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's pairs [experts, rows], and how many it has."""
    rows, top_k = routing.ids.shape
    sorted_pairs, counts = routing.ids.new_empty(experts, rows), routing.ids.new_empty(experts)
    gpu.launch(_group_by_expert, (experts,), routing.ids, sorted_pairs, counts, rows, TOP_K=top_k)
    return sorted_pairs, counts


@triton.jit(do_not_specialize=["rows"])
def _grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    sorted_pairs: tl.tensor,
    counts: tl.tensor,
    routing_weights: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """gate_up: from tokens to a row for each pair. down: from those rows to [choice, token]."""
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    N_TILES: tl.constexpr = triton.cdiv(N, OUTPUTS)
    pdl_trigger(PDL)
    pdl_wait(PDL)
    block, tile, e = tl.program_id(0) % N_TILES, tl.program_id(0) // N_TILES, tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(tl.load(counts + e, mask=e < EXPERTS, other=0), BLOCK_M)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    slot = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    count = tl.load(counts + expert)
    pair = tl.load(sorted_pairs + expert * rows + tl.minimum(slot, count - 1)).to(tl.int64)
    token = pair if FUNCTION is None else pair // TOP_K
    token_scales = None if x_scales is None else x_scales + token * (K // GROUP)
    row = expert.to(tl.int64) * (2 * N if GATED else N) + weight_rows(block, N, BLOCK_N, GATED)
    PADDED_K: tl.constexpr = triton.cdiv(K, BLOCK_K) * BLOCK_K
    y = matmul_tile(
        x + token * K,
        token_scales,
        slot < count,
        row,
        0,
        weight,
        scales,
        zeros,
        GROUP,
        K,
        PADDED_K,
        BLOCK_K,
    )
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)[None, :]
    result = activate_outputs(y, FUNCTION, GATED, LIMIT, UP_OFFSET)
    if FUNCTION is None:
        result *= tl.load(routing_weights + pair)[:, None]
        pair = pair % TOP_K * rows + pair // TOP_K
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    tl.store(out + pair[:, None] * N + n, result, mask=(slot[:, None] < count) & (n < N))


_QUANTISED_TILINGS = {
    4: [
        Tiling(16, 128, 128, 1, 4, 3),
        Tiling(32, 128, 128, 1, 4, 3),
        Tiling(128, 128, 64, 1, 4, 3),
    ],
    8: [Tiling(16, 64, 128, 1, 4, 3), Tiling(64, 64, 128, 1, 4, 3), Tiling(128, 64, 128, 1, 4, 3)],
}
"""By bit width: for few, some and many tokens per expert."""


def tiling(gpu: Gpu, weight: Weight, rows: int, top_k: int, itemsize: int) -> Tiling:
    """For a stacked weight [experts, out, in], and `rows` tokens."""
    if isinstance(weight, Packed) and itemsize == 2:
        size = next_power_of_2(rows + 1) // 2
        per_expert = size * top_k // weight.shape[0]
        return _QUANTISED_TILINGS[weight.bits][
            2 if per_expert >= 64 or size >= 1024 else per_expert >= 16
        ]
    if itemsize > 2 or (rows * top_k <= 24 * weight.shape[0] and rows < 1024):
        return Tiling(16, 64, min(256 // itemsize, 128), 1, 4, 3)
    if itemsize == 1:
        return Tiling(64, 128, 128, 1, 4, 3)
    wide = gpu.large_tiles and rows >= 1024
    return Tiling(128, 256, 64, 1, 8, 4) if wide else Tiling(128, 128, 64, 1, 8, 3)


def grouped_experts(
    gpu: Gpu,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    act: Act,
    routing: Routing,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    input_groups: tuple[int | None, int | None] = (None, None),
) -> Tensor:
    """[top_k, rows, hidden]: each chosen expert's weighted output, still to be summed.

    `input_groups` are each matmul's `Backend.input_group`.
    """
    (rows, top_k), (experts, hidden, width) = routing.ids.shape, down.shape
    sorted_pairs, counts = group_by_expert(gpu, routing, experts)
    inner, parts = x.new_empty(rows * top_k, width), x.new_empty(top_k, rows, hidden)
    if isinstance(routing, PartialRouting):
        parts.zero_()
    products = (x, gate_up, inner, act), (inner, down, parts, None)
    for product, bias, group in zip(products, biases, input_groups, strict=True):
        source, weight, out, gemm_act = product
        source, scales = (source, None) if group is None else quantise(gpu, source, group)
        tile = tiling(gpu, weight, rows, top_k, source.itemsize)
        tiles = min(rows * top_k, rows * top_k // tile.block_m + experts)
        gpu.launch(
            _grouped_gemm,
            (tiles * cdiv(weight.shape[1], tile.block_n),),
            *(source, scales, out, sorted_pairs, counts, routing.weights, bias, rows),
            *weight_arguments(weight),
            EXPERTS=experts,
            BLOCK_E=next_power_of_2(experts),
            TOP_K=top_k,
            N=out.shape[-1],
            K=weight.shape[2],
            **act_options(gemm_act),
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            BLOCK_K=max_block_k(weight, clamp(next_power_of_2(weight.shape[2]), 32, tile.block_k)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return parts
