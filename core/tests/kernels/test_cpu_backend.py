"""The CPU's fast paths, against the reference backend and against float64."""

import dataclasses
from array import array

import pytest
import torch

from archzoo.engine.runner.inputs import InputBuffers, shape_of
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.cpu import attention
from archzoo.kernels.cpu.backend import CpuBackend
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act, Add, AttentionSpec, LayerCache, Norm, QKPrep
from engine_watch import sequence_of

CPU, TORCH = CpuBackend(), TorchBackend()


@pytest.fixture
def random():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.mark.parametrize("threads", [1, 3, 6])
@pytest.mark.parametrize("rows", [0, 1, 7, 65])
@pytest.mark.parametrize("outputs", [402, 1026])
def test_a_weight_stored_by_columns_gives_the_same_product(
    monkeypatch, random, threads, rows, outputs
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = random(rows, 384), random(outputs, 384), random(outputs)
    wider = torch.cat([random(3, 384), weight]).T.contiguous().T
    for stored in weight, weight.T.contiguous().T, wider[3:]:
        y = CPU.in_proj(x, stored, bias)
        assert y.is_contiguous()
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(y.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("biased", "offset"), [(False, 0), (True, 1)])
def test_norms(random, rows, centered, biased, offset):
    x = random(rows, 40) + 1
    norm = Norm(random(40), random(40) if biased else None, 0.3, centered, offset)
    found, expected = (b.add_norm(x[None], x.dtype, norm, Add(x), norm) for b in (CPU, TORCH))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("value", [0, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("eps", [0, 1e-90, 1e-5])
def test_a_norm_of_extreme_values(value, eps):
    x, norm = torch.tensor([[value, 0.0]]), Norm(torch.ones(2), None, eps)
    found, expected = (b.add_norm(x[None], x.dtype, None, Add(), norm) for b in (CPU, TORCH))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("act", [Act("silu", True), Act("gelu"), Act("silu", True, limit=0.5)])
@pytest.mark.parametrize("add", ["none", "bare", "scaled", "plain"])
def test_a_whole_mlp_leaves_its_inputs_alone(random, act, add):
    x, norm = random(1, 24), Norm(random(24), None, 1e-5)
    up, down = random(32, 24) / 4, random(24, 16 if act.gated else 32) / 4
    add = {"none": None, "bare": Add(), "scaled": Add(x, 0.5), "plain": Add(x)}[add]
    before = x.clone()
    found, expected = (
        b.out_proj(b.in_proj(x, up, up[:, 0], norm, act), down, down[:, 0], add)
        for b in (CPU, TORCH)
    )
    torch.testing.assert_close(found, expected)
    assert torch.equal(x, before)


LAYERS = {
    "no RoPE": ({}, {}),
    "RoPE": ({"rotation": 16}, {}),
    "partial, interleaved RoPE": ({"rotation": 6, "interleaved": True}, {}),
    "window": ({"rotation": 16}, {"window": 7}),
    "window of one": ({}, {"window": 1}),
    "norms": ({"rotation": 16, "q_norm": 16, "k_norm": 16, "v_norm_eps": 0.1, "clip": 0.8}, {}),
    "narrow values": ({"rotation": 8}, {"value_dim": 8}),
    "keys as values": ({"rotation": 16, "parts": "qk"}, {}),
    "another layer's keys": ({"rotation": 16, "parts": "q"}, {}),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("pages", [[2, 3, 4], [4, 1, 2], [1, 2, 0], [3]])
def test_attention_for_one_row(random, layer, pages):
    """Slots that the row must not read hold NaN."""
    position, (prep, spec) = len(pages) * 4 - 3, LAYERS[layer]
    made = {"rotation": lambda n: random(1, n)}
    made |= dict.fromkeys(["q_norm", "k_norm"], lambda n: Norm(random(n), None, 0.1))
    prep = QKPrep(**{name: made.get(name, lambda x: x)(value) for name, value in prep.items()})
    spec = AttentionSpec(6, 2, 16, 0.3, **spec)
    seq = sequence_of(position + 1)
    seq.tables = [array("i", pages)]
    plan = Plan([Chunk(seq, position, position + 1, True)], [])
    batch = InputBuffers(torch.device("cpu"), 4, 5, 4).send(plan, shape_of(plan)).batch
    slots = [pages[i // 4] * 4 + i % 4 for i in range(position + 1)][-(spec.window or 99) :]
    slots = slots if prep.parts == "q" else slots[:-1]
    memory = torch.full((2, 2, 20, 16), torch.nan)
    memory[:, :, slots] = random(2, 2, len(slots), 16)
    ours, theirs = (LayerCache(m[0], m[1, ..., : spec.v_dim]) for m in (memory.clone(), memory))
    qkv = random(1, {"q": 96, "qk": 128, "qkv": 128 + 2 * spec.v_dim}[prep.parts])
    before, expected = qkv.clone(), TORCH.attention(qkv, prep, spec, theirs, batch)
    assert attention.covers(qkv, spec, ours)
    torch.testing.assert_close(CPU.attention(qkv, prep, spec, ours, batch), expected)
    torch.testing.assert_close(ours[:2], theirs[:2], equal_nan=True)
    assert torch.equal(qkv, before)


def test_no_option_of_attention_is_overlooked():
    """A new field must be followed in `cpu/attention.py`, or left to the reference there."""
    qkv, spec = torch.zeros(1, 12), AttentionSpec(1, 1, 4, 1.0)
    cache = LayerCache(qkv, qkv)
    followed = {"heads", "kv_heads", "head_dim", "scale", "window", "value_dim", "block_size"}
    for name in {field.name for field in dataclasses.fields(spec)} - followed:
        assert not attention.covers(qkv, dataclasses.replace(spec, **{name: 1}), cache), name
    for name in set(QKPrep._fields) - {"rotation", "interleaved"}:
        assert not attention.only_rotates(QKPrep(**{name: 1})), name
