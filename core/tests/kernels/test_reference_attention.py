"""Sliding windows in the torch backends: their values, and the work that they take."""

import pytest
import torch
import torch.nn.functional as F

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.batch_invariant import BatchInvariantBackend
from archzoo.kernels.specs import AttentionSpec, LayerCache, QKPrep
from attention_cases import PAGE, PAGES, batch_of

BACKENDS = [TorchBackend, BatchInvariantBackend]
DIM = 6  # so that most keys lie at unaligned addresses
QKV = torch.randn(2048, 4, DIM, generator=torch.Generator().manual_seed(0))


def attend(backend, spec, decodes, prefills):
    """Every sequence is a prefix of `QKV`. Keys that no query's window reaches are NaN."""
    batch, slots = batch_of(torch.device("cpu"), decodes, prefills, padded=False)
    memory = torch.full((2, 1, PAGES * PAGE, DIM), torch.nan)
    for cached, _ in decodes + prefills:
        oldest = max(cached + 1 - spec.window, 0)
        memory[:, 0, slots[oldest:cached]] = QKV[oldest:cached, 2:].transpose(0, 1)
        slots = slots[cached:]
    positions = batch.device.positions.long()
    qkv, cache = QKV[positions].flatten(1), LayerCache(*memory)
    return backend().attention(qkv, QKPrep(), spec, cache, batch), positions


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [1, 5, 300, 2**40])
def test_a_window_with_alibi_and_a_block_mask_follows_the_formula(backend, window):
    slopes, blocks = torch.tensor([0.0, 0.02]), torch.arange(12)
    mask = ((blocks[:, None] - blocks) % 3 != 1)[None]
    spec = AttentionSpec(2, 1, DIM, 0.4, window, None, slopes, mask, 50)
    found, positions = attend(backend, spec, [(590, 1), (2, 1), (64, 1)], [(310, 270), (0, 9)])
    keys = torch.arange(600)
    distance = positions[:, None] - keys
    visible = (distance >= 0) & (distance < window) & mask[0, positions[:, None] // 50, keys // 50]
    scores = QKV[positions, :2].transpose(0, 1) @ QKV[keys, 2].T * 0.4
    scores = (scores - slopes[:, None, None] * distance).masked_fill(~visible, -torch.inf)
    expected = scores.double().softmax(-1) @ QKV[keys, 3].double()
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1).float())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_distance_bias_and_sinks_for_each_row_follow_the_formula(backend):
    draws = torch.Generator().manual_seed(1)
    bias, sinks = torch.randn(282, 2, 7, generator=draws), torch.randn(282, 2, generator=draws)
    spec = AttentionSpec(2, 1, DIM, 0.4, 20, sinks=sinks, distance_bias=bias)
    found, positions = attend(backend, spec, [(590, 1), (2, 1), (64, 1)], [(310, 270), (0, 9)])
    for row, position in enumerate(positions.tolist()):
        latest = QKV[: position + 1].flip(0)[:20]
        scores = QKV[position, :2] @ latest[:, 2].T * 0.4
        scores[:, :7] += bias[row, :, : len(latest)]
        weights = scores.exp() / (scores.exp().sum(1) + sinks[row].exp())[:, None]
        torch.testing.assert_close(found[row], (weights @ latest[:, 3]).flatten())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_scores_computed_for_a_token_do_not_grow_with_its_position(backend, monkeypatch):
    sdpa, counts = F.scaled_dot_product_attention, []

    def counting(q, k, *arguments, **options):
        counts.append(len(q) * q.shape[2] * k.shape[2])
        return sdpa(q, k, *arguments, **options)

    def scores(decodes, prefills):
        counts.clear()
        attend(backend, AttentionSpec(2, 1, DIM, 0.4, window=32), decodes, prefills)
        return sum(counts)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    assert scores([(2000, 1), (40, 1)], []) == 2 * 32
    assert scores([], [(1900, 100)]) == scores([], [(100, 100)])
    assert scores([], [(0, 2048)]) < 4.4 * scores([], [(0, 512)])


@pytest.mark.parametrize("soft_cap", [None, 2.0])
def test_a_batch_invariant_window_gives_the_same_bits_in_any_chunk(soft_cap):
    spec = AttentionSpec(2, 1, DIM, 0.4, 37, soft_cap)
    whole, _ = attend(BatchInvariantBackend, spec, [], [(0, 300)])
    found, positions = attend(
        BatchInvariantBackend, spec, [(299, 1), (36, 1)], [(21, 70), (255, 3)]
    )
    assert torch.equal(found, whole[positions])
