"""Fused MoE on 4-bit weights. TMA copies whole tiles, so tokens are sorted first."""

import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Packed, PartialRouting, Routing, Weight
from archzoo.kernels.triton.common import pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, clamp, next_power_of_2
from archzoo.kernels.triton.hopper import four_bit, gemm
from archzoo.kernels.triton.matmul.dequant_4bit import permute_inputs
from archzoo.kernels.triton.moe.experts import group_by_expert


def serves(x: Tensor, gate_up: Weight, down: Weight) -> bool:
    """On 16-bit weights the portable kernel is as fast. Ungated experts run there too."""
    packed = all(isinstance(w, Packed) and four_bit.takes(w, x.dtype) for w in (gate_up, down))
    return packed and gate_up.shape[1] == 2 * down.shape[2]


def _tokens_per_tile(rows: int, top_k: int, experts: int) -> int:
    """Room for twice the tokens that an expert can expect."""
    expected = next_power_of_2(rows) * top_k // experts
    return 128 if rows > 512 else clamp(next_power_of_2(max(2 * expected, 1)), 8, 128)


def _tiling(block_m: int, halves: int, weight: Weight) -> gemm.Tiling:
    """Dequantising is the bottleneck of a small tile, and more warps on an SM hide its latency."""
    if block_m > 32:
        return gemm.tiling_for(block_m, 128, halves, weight)
    return gemm.tiling_for(block_m, 64, halves, weight)._replace(programs=3 if block_m == 8 else 2)


@triton.jit(do_not_specialize=["rows", "block_m"])
def _sort_tokens(
    x: tl.tensor,
    out: tl.tensor,
    sorted_pairs: tl.tensor,
    counts: tl.tensor,
    routing_weights: tl.tensor,
    table: tl.tensor,
    targets: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,
    SPANS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program fills one sorted row, and its entries of `gemm.Grouping`."""
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row, e = tl.program_id(0), tl.arange(0, BLOCK_E)
    sizes = tl.load(counts + e, e < EXPERTS, 0)
    before, tiles = tl.cumsum(sizes) <= row, tl.cdiv(sizes, block_m)
    expert, first = tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, sizes, 0))
    if row == 0:
        tl.store(table, tl.sum(tiles))
    if expert < EXPERTS:
        slot = row - first
        if slot % block_m == 0:
            entry = table + 1 + 3 * (tl.sum(tl.where(before, tiles, 0)) + slot // block_m)
            tl.store(entry, expert)
            tl.store(entry + 1, row)
            tl.store(entry + 2, first + tl.load(counts + expert))
        pair = tl.load(sorted_pairs + expert * rows + slot)
        tl.store(targets + row, pair % TOP_K * rows + pair // TOP_K)
        tl.store(factors + row, tl.load(routing_weights + pair))
        k = tl.arange(0, SPANS)[:, None] * 64 + tl.arange(0, 64)[None, :]
        values = tl.load(x + (pair // TOP_K).to(tl.int64) * K + k, k < K)
        tl.store(out + row.to(tl.int64) * K + k, permute_inputs(values), k < K)


def grouped_experts(
    gpu: Gpu,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    act: Act,
    routing: Routing,
    biases: tuple[Tensor | None, Tensor | None],
) -> Tensor:
    """As `moe.experts.grouped_experts`."""
    (rows, top_k), (experts, hidden, width) = routing.ids.shape, down.shape
    pairs, block_m = rows * top_k, _tokens_per_tile(rows, top_k, experts)
    tiles = _tiling(block_m, 2, gate_up), _tiling(block_m, 1, down)
    table = routing.ids.new_empty(1 + 3 * min(pairs, pairs // block_m + experts))
    tokens, targets = x.new_empty(pairs, hidden), routing.ids.new_empty(pairs)
    factors = routing.weights.new_empty(pairs)
    gpu.launch(
        _sort_tokens,
        (pairs,),
        *(x, tokens, *group_by_expert(gpu, routing, experts), routing.weights),
        *(table, targets, factors, rows, block_m),
        EXPERTS=experts,
        BLOCK_E=next_power_of_2(experts),
        TOP_K=top_k,
        K=hidden,
        SPANS=max(next_power_of_2(hidden) // 64, 1),
        num_warps=clamp(next_power_of_2(hidden) // 2048, 1, 8),
    )
    inner, parts = x.new_empty(pairs, width), x.new_empty(top_k, rows, hidden)
    if isinstance(routing, PartialRouting):
        parts.zero_()
    first, second = gemm.Grouping(table), gemm.Grouping(table, targets, factors)
    gemm.launch(gpu, tiles[0], inner, tokens, gate_up, biases[0], act, grouping=first, permute=True)
    gemm.launch(gpu, tiles[1], parts, inner, down, biases[1], None, grouping=second)
    return parts
