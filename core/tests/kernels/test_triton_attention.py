from array import array

import pytest
import torch

from archzoo import Sampling
from archzoo.engine.inputs import InputBuffers
from archzoo.engine.request import Request
from archzoo.engine.runner import shape_of
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.specs import LayerCache
from attention_cases import BATCHES, LAYERS, PAGE, PAGES, TORCH, batch_of, check_attention, layer_of


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("sequences", BATCHES)
def test_attention_with_nan_in_all_padding_and_unused_cache(rig, sequences, layer):
    check_attention(rig, rig.backend, BATCHES[sequences], LAYERS[layer])


def test_one_long_sequence_among_short_ones(rig):
    sequences = [(1300, 1), (70, 1), (5, 1)], []
    check_attention(rig, rig.backend, sequences, LAYERS["grouped"], uneven=True)


@pytest.mark.parametrize("layer", ["seven to one, odd size", "twenty to one", "block mask"])
def test_deterministic_attention(rig, layer):
    check_attention(rig, rig.deterministic(), ([(70, 1)], [(60, 9)]), LAYERS[layer])


@pytest.mark.parametrize("sequences", ["one long decode", "mixed"])
def test_an_fp8_cache(rig, sequences):
    """Keys and values are chosen so that FP8 holds them exactly, but for one that is too large."""
    batch, cached = batch_of(rig.device, *BATCHES[sequences], padded=False)
    prep, heads = layer_of(rig, batch.shape.rows, (4, 2, 64))
    qkv = rig.random(batch.shape.rows, 8 * 64).to(torch.float8_e4m3fn).to(rig.dtype)
    qkv[0, -1] = 1000
    memory = torch.full((2, 2, PAGES * PAGE, 64), torch.nan, device=rig.device, dtype=rig.dtype)
    memory[:, :, cached] = rig.random(2, 2, len(cached), 64, scale=3)
    ours, expected = memory.to(torch.float8_e4m3fn), memory.to(torch.float8_e4m3fn)
    reference = TORCH.attention(qkv.float(), prep, heads, LayerCache(*expected, 0.5, 0.25), batch)
    rig.check(
        rig.backend.attention(qkv, prep, heads, LayerCache(*ours, 0.5, 0.25), batch), reference
    )
    assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("layer", ["grouped", "sinks"])
def test_chained_rows_see_each_other_as_a_prefill_does(rig, layer):
    """Four tokens of one request, across a page's edge, each given as a decoding sequence."""
    whole, cached = batch_of(rig.device, [], [(126, 4)], padded=False)
    request = Request(array("i", [0] * 130), Sampling(), limit=131)
    request.tables = [array("i", whole.host.pages[:3])]
    plan = Plan([Chunk(request, at, at + 1, True) for at in range(126, 130)], [])
    chained = InputBuffers(rig.device, 4, PAGES, PAGE).send(plan, shape_of(plan)).batch
    prep, heads = layer_of(rig, 4, **LAYERS[layer])
    qkv = rig.random(4, (heads.queries + 2 * heads.keys) * heads.size)
    shape = 2, heads.keys, PAGES * PAGE, heads.size
    memory = torch.full(shape, torch.nan, device=rig.device, dtype=rig.dtype)
    memory[:, :, cached] = rig.random(2, heads.keys, len(cached), heads.size)
    expected = LayerCache(*memory.to(torch.float32, copy=True))
    reference = TORCH.attention(qkv.float(), rig.widen(prep), heads, expected, whole)
    rig.check(rig.backend.attention(qkv, prep, heads, LayerCache(*memory), chained), reference)
