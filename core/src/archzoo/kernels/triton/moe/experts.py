"""Routing, and the experts' products for many rows as a grouped GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels.specs import Act, Packed, PartialRouting, Routing, Weight, cdiv
from archzoo.kernels.triton.common import act_options, signal, wait, weight_rows
from archzoo.kernels.triton.gpu import Gpu, clamp, power_of_two
from archzoo.kernels.triton.matmul.dequant import weight_arguments
from archzoo.kernels.triton.matmul.gemm import Tiling, chunk_for, finish, multiply


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    K_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    signal(HOPPER)
    wait(HOPPER)
    row, e, j = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, K_BLOCK)
    line = logits + row * EXPERTS
    x = tl.load(line + e, mask=e < EXPERTS, other=float("-inf"))
    # Ranked as integers, so that even a padding row's NaN gives distinct experts that exist.
    TAKEN: tl.constexpr = -(2**31)
    bits = x.to(tl.int32, bitcast=True)
    rank = tl.where(e < EXPERTS, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 1), TAKEN)
    chosen = tl.zeros((K_BLOCK,), tl.int32)
    for i in tl.static_range(TOP_K):
        best = tl.min(tl.where(rank == tl.max(rank), e, BLOCK))
        chosen = tl.where(j == i, best, chosen)
        rank = tl.where(e == best, TAKEN, rank)
    top = tl.max(x)
    kept = tl.exp(tl.load(line + chosen, mask=j < TOP_K, other=float("-inf")) - top)
    total = tl.sum(kept) if NORMALIZE else tl.sum(tl.exp(x - top))
    tl.store(ids + row * TOP_K + j, chosen, mask=j < TOP_K)
    tl.store(weights + row * TOP_K + j, kept / total, mask=j < TOP_K)


def route(gpu: Gpu, logits: Tensor, top_k: int, normalize: bool) -> Routing:
    rows, experts = logits.shape
    routing = Routing(
        logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    )
    gpu.launch(
        _route,
        (rows,),
        *(logits.contiguous(), *routing),
        EXPERTS=experts,
        BLOCK=power_of_two(experts),
        TOP_K=top_k,
        K_BLOCK=power_of_two(top_k),
        NORMALIZE=normalize,
        num_warps=1,
    )
    return routing


@triton.jit(do_not_specialize=["rows"])
def _gather(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """List each expert's (row, choice) pairs, as `row * TOP_K + choice`."""
    signal(HOPPER)
    wait(HOPPER)
    expert, count = tl.program_id(0), 0
    for start in range(0, rows * TOP_K, 1024):
        pair = start + tl.arange(0, 1024)
        mine = tl.load(ids + pair, mask=pair < rows * TOP_K, other=-1) == expert
        place = count + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(members + expert * rows + place, pair, mask=mine & (place < rows))
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit(do_not_specialize=["rows"])
def _grouped(
    x: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    mixing: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    EXPERTS: tl.constexpr,
    E_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Gated: from rows to a line for each pair. Plain: from those lines to [choice, row]."""
    OUTPUTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    BLOCKS: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    signal(HOPPER)
    wait(HOPPER)
    block, tile, e = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS, tl.arange(0, E_BLOCK)
    tiles = tl.cdiv(tl.load(counts + e, mask=e < EXPERTS, other=0), TOKENS)
    before = tl.cumsum(tiles) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    count = tl.load(counts + expert)
    pair = tl.load(members + expert * rows + tl.minimum(place, count - 1)).to(tl.int64)
    tokens = x + (pair // TOP_K if GATED else pair) * K
    row = expert.to(tl.int64) * (2 * N if GATED else N) + weight_rows(block, N, ROWS, GATED)
    LENGTH: tl.constexpr = (K + CHUNK - 1) // CHUNK * CHUNK
    y = multiply(tokens, place < count, row, 0, weight, scales, zeros, GROUP, K, LENGTH, CHUNK)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)[None, :]
    result = finish(y, FUNCTION, GATED, LIMIT, UP_OFFSET)
    if not GATED:
        result *= tl.load(mixing + pair)[:, None]
        pair = pair % TOP_K * rows + pair // TOP_K
    n = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    tl.store(out + pair[:, None] * N + n, result, mask=(place[:, None] < count) & (n < N))


_PACKED = {
    4: [
        Tiling(16, 128, 128, 1, 4, 3),
        Tiling(32, 128, 128, 1, 4, 3),
        Tiling(128, 128, 64, 1, 4, 3),
    ],
    8: [Tiling(16, 64, 128, 1, 4, 3), Tiling(64, 64, 128, 1, 4, 3), Tiling(128, 64, 128, 1, 4, 3)],
}
"""By the codes' bits: for few, some and many rows to an expert."""


def tiling(weight: Weight, rows: int, top_k: int, item: int) -> Tiling:
    """For a stack of experts, and inputs with `item` bytes an element."""
    if isinstance(weight, Packed) and item == 2:
        size = power_of_two(rows + 1) // 2
        each = size * top_k // weight.shape[0]
        return _PACKED[weight.bits][2 if each >= 64 or size >= 1024 else each >= 16]
    crowded = (rows * top_k > 24 * weight.shape[0] or rows >= 1024) and item == 2
    return Tiling(128, 128, 64, 1, 8, 3) if crowded else Tiling(16, 64, 256 // item, 1, 4, 3)


def grouped_experts(
    gpu: Gpu,
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    act: Act,
    routing: Routing,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """[choices, rows, hidden]: each choice's weighted output, left to be summed."""
    (rows, top_k), (experts, hidden, width) = routing.ids.shape, down.shape
    members, counts = routing.ids.new_empty(experts, rows), routing.ids.new_empty(experts)
    gpu.launch(_gather, (experts,), routing.ids, members, counts, rows, TOP_K=top_k)
    inner, parts = x.new_empty(rows * top_k, width), x.new_empty(top_k, rows, hidden)
    if isinstance(routing, PartialRouting):
        parts.zero_()
    products = (x, gate_up, inner, act), (inner, down, parts, None)
    for (source, weight, out, own_act), bias in zip(products, biases, strict=True):
        tile = tiling(weight, rows, top_k, x.itemsize)
        tiles = min(rows * top_k, rows * top_k // tile.tokens + experts)
        gpu.launch(
            _grouped,
            (tiles * cdiv(weight.shape[1], tile.rows),),
            *(source, out, members, counts, routing.weights, bias, rows),
            *weight_arguments(weight),
            EXPERTS=experts,
            E_BLOCK=power_of_two(experts),
            TOP_K=top_k,
            N=out.shape[-1],
            K=weight.shape[2],
            **act_options(own_act),
            TOKENS=tile.tokens,
            ROWS=tile.rows,
            CHUNK=chunk_for(weight, clamp(power_of_two(weight.shape[2]), 32, tile.chunk)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return parts
