"""The sampler's kernels: bias, penalties and bitmask; then top-k and top-p; then the draw.

Nothing is sorted: a threshold is found by bisection, and the best logit under Gumbel noise wins.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archzoo.kernels import specs
from archzoo.kernels.specs import cdiv
from archzoo.kernels.triton.common import is_last, pdl_trigger, pdl_wait
from archzoo.kernels.triton.gpu import Gpu, next_power_of_2

NO_TOKEN = tl.constexpr(specs.NO_TOKEN)
INF = tl.constexpr(float("inf"))


@triton.jit
def _edit_logits(
    logits: tl.tensor,
    out: tl.tensor,
    count_slots: tl.tensor,
    bias_slots: tl.tensor,
    mask_rows: tl.tensor,
    repetition_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    unread: tl.tensor,
    sampled: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    bitmask: tl.tensor,
    VOCAB: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row = tl.program_id(1)
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCAB
    x = tl.load(logits + row.to(tl.int64) * VOCAB + token, mask=inside, other=0.0)
    if biases is not None:
        slot = tl.load(bias_slots + row).to(tl.int64)
        x += tl.load(biases + slot * TABLE_WIDTH + token, mask=inside & (slot >= 0), other=0.0)
    if counts is not None:
        slot = tl.load(count_slots + row).to(tl.int64)
        if slot >= 0:
            count = tl.load(counts + slot * TABLE_WIDTH + token, mask=inside, other=0)
            for depth in tl.static_range(DEPTH):
                index = tl.load(unread + depth * MAX_ROWS + row)
                count += tl.where(token == tl.load(sampled + index, index >= 0, -1), 2, 0)
            repetition = tl.load(repetition_penalties + row)
            x = tl.where(count > 0, tl.where(x > 0, x / repetition, x * repetition), x)
            penalty = (count // 2).to(tl.float32) * tl.load(frequency_penalties + row)
            x -= penalty + tl.where(count > 1, tl.load(presence_penalties + row), 0.0)
    mask_row = tl.load(mask_rows + row)
    if mask_row >= 0:
        words = tl.load(bitmask + mask_row * MASK_WORDS + token // 32, mask=inside, other=0)
        x = tl.where((words >> (token % 32)) & 1 == 1, x, -INF)
    tl.store(out + row.to(tl.int64) * VOCAB + token, x, mask=inside)


def edit_logits(gpu: Gpu, logits: Tensor, edits: specs.LogitEdits) -> Tensor:
    """The tables may be wider than the logits, as a draft may lack the target's spare ids."""
    (rows, vocab), out = logits.shape, torch.empty_like(logits)
    block = min(next_power_of_2(vocab), 2048)
    table = edits.biases if edits.counts is None else edits.counts
    gpu.launch(
        _edit_logits,
        (cdiv(vocab, block), rows),
        *(logits, out, *edits),
        VOCAB=vocab,
        TABLE_WIDTH=vocab if table is None else table.shape[1],
        MASK_WORDS=edits.bitmask.shape[1],
        DEPTH=len(edits.unread),
        MAX_ROWS=edits.unread.stride(0),
        BLOCK=block,
    )
    return out


@triton.jit
def _amount(x: tl.tensor, kept: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """Each kept logit counts as 1, or with a `softmax` of (top, temperature), as its mass."""
    if softmax is None:
        amounts = kept.to(tl.float32)
    else:
        amounts = tl.where(kept, tl.exp((x - softmax[0]) / softmax[1]), 0.0)
    return amounts


@triton.jit
def _scan(
    logits: tl.tensor, pivot: tl.tensor, softmax: tl.tuple, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """The amount of the logits from `pivot` up, the least of them, and those next below.

    Each lane keeps its best two below the pivot. They hold every such logit above `rest`.
    """
    amount, least = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), INF, tl.float32)
    first, second, third = -least, -least, -least
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(logits + token, mask=token < VOCAB, other=-INF)
        amount += _amount(x, x >= pivot, softmax)
        least = tl.minimum(least, tl.where(x >= pivot, x, INF))
        x = tl.where(x < pivot, x, -INF)
        third = tl.maximum(third, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(first, x))
        first = tl.maximum(first, x)
    return tl.sum(amount), tl.min(least), tl.join(first, second), tl.max(third)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low / 2 + high / 2
    return tl.where(middle > low, middle, high)


@triton.jit
def _bisect_registers(
    x: tl.tensor, need: tl.tensor, rest: tl.tensor, softmax: tl.tuple
) -> tl.tensor:
    """As `_bisect`, where the values of `x` above `rest` are known to be enough."""
    amounts = _amount(x, x > rest, softmax)
    low, high = tl.min(tl.where(x > rest, x, INF)), tl.max(x)
    while low < high:
        pivot = _middle(low, high)
        if tl.sum(tl.where(x >= pivot, amounts, 0.0)) >= need:
            low = tl.min(tl.where(x >= pivot, x, INF))
        else:
            high = tl.max(tl.where(x < pivot, x, -INF))
    return low


@triton.jit
def _bisect(
    logits: tl.tensor,
    need: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    softmax: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps `need`, and at least `low`.

    A pivot within some hundreds of logits of it ends the search. That is often the first, the top.
    The next few come from Newton's method, with the logits just below a pivot for the slope.
    """
    high, pivot, scans = top, top, 0
    while low < high:
        amount, least, near, rest = _scan(logits, pivot, softmax, VOCAB, BLOCK)
        nearby = tl.sum(_amount(near, near > rest, softmax))
        if amount >= need:
            low = least
        elif amount + nearby >= need:
            low = tl.maximum(low, _bisect_registers(near, need - amount, rest, softmax))
            high = low
        else:
            high = rest
        scans += 1
        pivot = tl.minimum(pivot - (need - amount - nearby / 2) * (pivot - rest) / nearby, high)
        pivot = tl.where((scans < 8) & (pivot > low), pivot, _middle(low, high))
    return low


@triton.jit
def _threshold(
    logits: tl.tensor,
    thresholds: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The lowest logit of each row that survives top-k, then top-p, then min-p."""
    pdl_trigger(PDL)
    pdl_wait(PDL)
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    threshold = -INF
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        tops, lows = tl.full((BLOCK,), -INF, tl.float32), tl.full((BLOCK,), INF, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(logits + token, mask=token < VOCAB, other=-INF)
            tops = tl.maximum(tops, tl.where(x < INF, x, -INF))
            lows = tl.minimum(lows, tl.where(x > -INF, x, INF))
        top, threshold = tl.max(tops), tl.min(lows)
        if top_k > 0:
            threshold = _bisect(logits, top_k.to(tl.float32), threshold, top, None, VOCAB, BLOCK)
        if top_p < 1:
            mass = _scan(logits, threshold, (top, temperature), VOCAB, BLOCK)[0]
            need = top_p * mass
            threshold = _bisect(logits, need, threshold, top, (top, temperature), VOCAB, BLOCK)
        if min_p > 0:
            threshold = tl.maximum(threshold, top + temperature * tl.log(min_p))
    tl.store(thresholds + row, threshold)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _sample(
    logits: tl.tensor,
    out: tl.tensor,
    thresholds: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    counters: tl.tensor,
    temperatures: tl.tensor,
    seeds_low: tl.tensor,
    seeds_high: tl.tensor,
    positions: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    part, row, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    token = part * BLOCK + tl.arange(0, BLOCK)
    temperature = tl.load(temperatures + row)
    noise = tl.zeros((BLOCK,), tl.float32)
    if temperature > 0:
        position = _hash(tl.load(positions + row).to(tl.uint32, bitcast=True))
        first = _hash(tl.load(seeds_low + row).to(tl.uint32, bitcast=True) ^ position)
        second = _hash(tl.load(seeds_high + row).to(tl.uint32, bitcast=True) + first)
        bits = _hash(_hash(token.to(tl.uint32) ^ first) + second)
        u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 0.99999994)
        # The winning tokens have a small u, which 1 - u would round away.
        exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
        noise = -temperature * tl.log(exponential)
    pdl_wait(PDL)

    x = tl.load(logits + row.to(tl.int64) * VOCAB + token, mask=token < VOCAB, other=-INF)
    scores = x + noise
    if thresholds is not None:
        scores = tl.where(x < tl.load(thresholds + row), -INF, scores)
    scores = tl.where(x < INF, scores, INF)  # NaN counts as +inf
    best = tl.max(scores)
    tl.store(best_scores + row * PARTS + part, best)
    tl.store(best_tokens + row * PARTS + part, tl.min(tl.where(scores == best, token, VOCAB)))
    if is_last(counters + row, parts):
        i = tl.arange(0, PARTS)
        bests = tl.load(best_scores + row * PARTS + i, i < parts, -INF, cache_modifier=".cg")
        tokens = tl.load(best_tokens + row * PARTS + i, i < parts, VOCAB, cache_modifier=".cg")
        best = tl.max(bests)
        winner = tl.min(tl.where(bests == best, tokens, VOCAB))
        tl.store(out + row, tl.where(tl.abs(best) < INF, winner, NO_TOKEN))


def thresholds_of(gpu: Gpu, logits: Tensor, draw: specs.SamplingBatch) -> Tensor:
    rows, vocab = logits.shape
    thresholds, block = logits.new_empty(rows), min(next_power_of_2(vocab), 8192)
    gpu.launch(
        _threshold,
        (rows,),
        *(logits, thresholds, draw.temperature, draw.top_k, draw.top_p, draw.min_p),
        VOCAB=vocab,
        BLOCK=block,
        num_warps=max(block // 256, 1),
    )
    return thresholds


def sample(
    gpu: Gpu, logits: Tensor, draw: specs.SamplingBatch, truncate: bool, out: Tensor
) -> None:
    rows, vocab = logits.shape
    thresholds = thresholds_of(gpu, logits, draw) if truncate else None
    block = min(next_power_of_2(vocab), 2048)
    parts = next_power_of_2(cdiv(vocab, block))
    bests = logits.new_empty(rows, parts), logits.new_empty(rows, parts, dtype=torch.int32)
    gpu.launch(
        _sample,
        (cdiv(vocab, block), rows),
        *(logits, out, thresholds, *bests, gpu.counters),
        *(draw.temperature, draw.seed_low, draw.seed_high, draw.position),
        VOCAB=vocab,
        BLOCK=block,
        PARTS=parts,
    )
