"""The kernels of JetMoE, Doge and Kolibri 1.1 against their torch references, at larger sizes."""

import pytest
import torch

from archzoo.layers import Paged
from archzoo_doge.layers import CachedScores
from archzoo_jetmoe.routed import RoutedLinear
from archzoo_kolibri.sparse import BestKeys

PAGE = 64


@pytest.mark.parametrize(("rows", "shared"), [(1, True), (32, False), (70, True), (70, False)])
def test_a_routed_projection(rig, rows, shared):
    inputs, outputs = (40, 24) if rig.device.type == "cpu" else (2048, 2048)
    layer = RoutedLinear(8, inputs, outputs)
    weight = rig.random(8, outputs, inputs, scale=inputs**-0.5)
    x, ids = rig.random(rows, inputs * (2 - shared)), rig.random(rows, 8).argsort()[:, :2]
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    wanted = weight.float()[ids] @ x.float().view(rows, -1, inputs, 1)
    rig.check(layer.kernel(x, ids.to(x)), wanted.flatten(1))


def cached(rig, length, width):
    """One decoding row, whose pages lie in reverse."""
    pool = rig.random(-(-length // PAGE), PAGE, width)
    pages = torch.arange(len(pool), device=rig.device).int().flip(0)
    lengths = pages.new_tensor([length])
    entries = pool.flip(0).flatten(0, 1)[:length]
    return Paged(pool, pages, lengths * 0, lengths, PAGE, 1, False), entries, lengths - 1


def test_scores_that_are_cached(rig):
    paged, entries, _ = cached(rig, 2100, 2)
    scores = torch.zeros(1, 2, 2112, device=rig.device)
    CachedScores(2048, heads=2).kernel(paged, scores)
    assert torch.equal(scores[0, :, :2100], entries.float().T)


def test_keys_within_chosen_blocks(rig):
    length, size = (600, 16) if rig.device.type == "cpu" else (20000, 128)
    paged, entries, positions = cached(rig, length, size)
    blocks = rig.random(length // 16).argsort()[:21].sort().values.int()
    blocks = torch.cat([blocks, blocks.new_tensor([-1] * 3)])[None]
    indexer, q = BestKeys(64, 8, 128, 16), rig.random(1, 12 * size)
    scores = torch.zeros(1, 1, length + 8, device=rig.device)
    indexer.kernel(q, paged, blocks, scores)
    ours, wanted = scores[..., :length], indexer.reference(q, entries, blocks, positions)
    assert torch.equal(ours.isposinf(), wanted.isposinf())
    assert torch.equal(ours.isneginf(), wanted.isneginf())
    rig.check(ours.nan_to_num(0, 0, 0), wanted.nan_to_num(0, 0, 0))
