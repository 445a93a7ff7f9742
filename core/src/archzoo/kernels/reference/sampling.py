"""Sampling in plain torch: the largest of `logit / temperature` plus hashed Gumbel noise."""

import torch
from torch import Tensor

from archzoo.kernels.specs import NO_TOKEN, LogitEdits, SamplingBatch

_WORD = 0xFFFFFFFF


def edit_logits(logits: Tensor, edits: LogitEdits) -> Tensor:
    edited, vocab = logits.clone(), logits.shape[1]
    slots = torch.stack([edits.count_slot, edits.bias_slot, edits.mask_row], 1)[: len(logits)]
    for row, (x, (count_slot, bias_slot, mask_row)) in enumerate(
        zip(edited, slots.tolist(), strict=True)
    ):
        if edits.biases is not None and bias_slot >= 0:
            x += edits.biases[bias_slot, :vocab]
        if edits.counts is not None and count_slot >= 0:
            _penalize(x, edits.counts[count_slot, :vocab].clone(), edits, row)
        if mask_row >= 0:
            bits = edits.bitmask[mask_row, :, None] >> torch.arange(32, device=x.device)
            x.masked_fill_(bits.flatten()[:vocab] & 1 == 0, -torch.inf)
    return edited


def _penalize(logits: Tensor, counts: Tensor, edits: LogitEdits, row: int) -> None:
    unread = edits.unread[:, row]
    for token in edits.sampled[unread[unread >= 0]].tolist():
        if 0 <= token < len(counts):
            counts[token] += 2
    seen = counts.nonzero()[:, 0]
    x, generated, repetition = logits[seen], counts[seen] // 2, edits.repetition_penalty[row]
    penalty = generated * edits.frequency_penalty[row]
    penalty += generated.sign() * edits.presence_penalty[row]
    logits[seen] = torch.where(x > 0, x / repetition, x * repetition) - penalty


def sample(logits: Tensor, draw: SamplingBatch, truncate: bool) -> Tensor:
    best, tokens = logits.max(-1)
    for row in draw.temperature.nonzero()[:, 0].tolist():
        own = SamplingBatch(*(field[row] for field in draw))
        scores = (logits[row] - best[row]) / own.temperature
        kept = (scores >= _threshold(scores, own)).nonzero()[:, 0] if truncate else None
        if kept is None or not len(kept):
            kept = torch.arange(len(scores), device=scores.device)
        tokens[row] = kept[(scores[kept] + _noise(kept, own)).argmax()]
    return torch.where(best.isfinite(), tokens, NO_TOKEN)


def sampled_scores(logits: Tensor, draw: SamplingBatch, truncate: bool, tokens: Tensor) -> Tensor:
    """The logits after temperature and truncation, for a whole batch and without a sync.

    A greedy row has neither. `tokens` [rows, 1] were sampled, so they survive any rounding.
    """
    temperature, top_k, top_p, min_p = (field[: len(logits), None] for field in draw[:4])
    scores = (logits - logits.amax(-1, keepdim=True)) / temperature.where(temperature > 0, 1)
    if not truncate:
        return scores
    ranked, vocab = scores.sort(descending=True).values, scores.shape[1]
    by_k = ranked.gather(1, top_k.where(top_k > 0, vocab).clamp(max=vocab).long() - 1)
    mass = ranked.masked_fill(ranked < by_k, -torch.inf).double().softmax(-1).cumsum_(-1)
    by_p = ranked.gather(1, (mass < top_p).sum(-1, keepdim=True).clamp(max=vocab - 1))
    threshold = by_p.where(top_p < 1, by_k).maximum(by_k).maximum(min_p.log())
    threshold = threshold.minimum(scores.gather(1, tokens))
    return scores.masked_fill_((scores < threshold) & (temperature > 0), -torch.inf)


def _threshold(scores: Tensor, draw: SamplingBatch) -> Tensor:
    """The lowest score that survives top-k, then top-p, then min-p. Ties all survive."""
    threshold = draw.min_p.log()
    if draw.top_k == 0 and draw.top_p == 1:
        return threshold
    if 0 < draw.top_k < len(scores):
        scores = scores[scores >= scores.topk(int(draw.top_k)).values[-1].nan_to_num(-torch.inf)]
    if not len(scores):
        return threshold
    ranked = scores.sort(descending=True).values
    if draw.top_p < 1:
        short = ranked.double().softmax(-1).cumsum(-1) < draw.top_p
        ranked = ranked[: int(short.sum()) + 1]
    return torch.maximum(threshold, ranked[-1])


def _noise(tokens: Tensor, draw: SamplingBatch) -> Tensor:
    first = _hash((draw.seed_low.long() & _WORD) ^ _hash(draw.position.long()))
    second = _hash((draw.seed_high.long() + first) & _WORD)
    bits = _hash((_hash(tokens ^ first) + second) & _WORD)
    uniform = (bits.double() + 0.5) / 2**32
    return -torch.log(-torch.log1p(-uniform)).float()


def _hash(x: Tensor) -> Tensor:
    """The 32-bit finaliser of MurmurHash3, on words held in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)
