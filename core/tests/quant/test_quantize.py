"""`quantize=`, against rounding written out here and transformers on the rounded weights."""

import pytest
import torch

import archzoo
import tiny_models
from archzoo import ArchzooError, ArchzooWarning
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Packed
from archzoo.layers.module import held_bytes
from archzoo.loader import allocate
from archzoo.quant import quantiser
from tiny_models import assert_logits_match, edit_json

SIZES = {"hidden_size": 64, "intermediate_size": 128}


def fp8(w, axes=-1):
    scale = w.abs().amax(axes, keepdim=True) / 448
    return (w / scale).to(torch.float8_e4m3fn).float() * scale


def int8(w):
    scale = w.abs().amax(-1, keepdim=True) / 127.5
    return (w / scale).round().clamp(-128, 127) * scale


def int4(w):
    groups = w.unflatten(-1, (-1, 32))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scale = (high - low) / 15
    zero = (-low / scale).round()
    return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).flatten(-2)


def mxfp4(w):
    values, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), w.unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1, True).double() / 6).log2().ceil().exp2().float()
    even_first = values[[0, 2, 4, 6, 1, 3, 5, 7]]  # they win ties
    nearest = even_first[((groups / scale).abs()[..., None] - even_first).abs().argmin(-1)]
    return (nearest * groups.sign() * scale).flatten(-2)


@pytest.mark.parametrize(
    ("model_type", "name", "rounded"),
    [
        ("llama", "fp8wo", fp8),
        ("llama", "fp8dq-per_tensor", lambda w: fp8(w, (0, 1))),
        ("llama", "int8wo", int8),
        ("llama", "int4wo-32", int4),
        ("mixtral", "int4-32", int4),
        ("mixtral", "mxfp4", mxfp4),
        ("gpt_neox", "int8", int8),
        ("gpt2", "int4-32", lambda w: int4(w.T).T),
    ],
)
def test_logits_are_those_of_the_rounded_weights(tmp_path, monkeypatch, model_type, name, rounded):
    monkeypatch.setattr(quantiser, "_CHUNK", 1500)
    reference = tiny_models.save(tmp_path, model_type=model_type, **SIZES)
    for key, weight in reference.named_parameters():
        if weight.ndim > 1 and key.split(".")[2:3] and key.split(".")[2].isdigit():
            weight.copy_(weight if key.endswith("mlp.gate.weight") else rounded(weight))
    with archzoo.load(tmp_path, "cpu", quantize=name) as model:
        assert isinstance(model._engine.runner.model.blocks[0].attn.qkv.weight, Packed)
        assert_logits_match(model, reference)


def test_random_weights_are_packed_too(folder):
    edit_json(folder / "config.json", **SIZES)
    sizes = {}
    for name in None, "fp8", "int4wo-32":
        with archzoo.load(folder, "cpu", "bfloat16", quantize=name, random_weights=True) as model:
            assert model.logits([[3, 4]])[0].std() > 0.05
            sizes[name] = held_bytes(model._engine.runner.model.blocks)
    assert sizes["fp8"] < 0.55 * sizes[None] and sizes["int4wo-32"] < 0.31 * sizes[None]


def test_random_weights_take_the_blocks_of_fp8_that_the_config_states(folder):
    stated = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_json(folder / "config.json", **SIZES, quantization_config=stated)
    with archzoo.load(folder, "cpu", random_weights=True) as model:
        weight = model._engine.runner.model.blocks[0].mlp.down.weight
        assert (weight.kind, weight.group, weight.zeros) == ("fp8", 32, None)
        assert dense(weight, torch.float32).std() == pytest.approx(0.02, rel=0.1)


def test_packing_only_experts_needs_some(checkpoint):
    with pytest.raises(ArchzooError, match="experts"):
        archzoo.load(checkpoint, "cpu", quantize="mxfp4-experts")


def test_rows_of_zeros_stay_zero():
    for name in "fp8", "int8", "int4-32", "mxfp4":
        packed = quantiser.parse_quantize(name).pack(torch.zeros(2, 32), "cpu", torch.float16)
        assert packed.scales.min() > 0 and not packed.codes.float().any()


def test_a_group_that_does_not_fit_leaves_the_layer_and_says_so(checkpoint, reference):
    with pytest.warns(ArchzooWarning, match=r"groups of 128 .* blocks.0.attn.qkv.* MB"):
        assert_logits_match(archzoo.load(checkpoint, "cpu", quantize="int4"), reference)


@pytest.mark.parametrize("name", ["int4wo-48", "gemlite-4-64", "", 8, ["fp8"]])
def test_an_unknown_name_is_refused(checkpoint, name):
    with pytest.raises(ArchzooError, match=r"quantize=.* use fp8, "):
        archzoo.load(checkpoint, "cpu", quantize=name)


def test_a_model_too_large_is_refused_with_both_sizes_and_the_options(folder, monkeypatch):
    edit_json(folder / "config.json", intermediate_size=2**23, hidden_size=2**16)
    with pytest.raises(ArchzooError, match=r"need 13194.4 GB, but cpu has .*bfloat16.*'int4'"):
        archzoo.load(folder, "cpu", random_weights=True)
    monkeypatch.setattr(allocate, "free_bytes", lambda device: 10**9)
    with pytest.raises(ArchzooError, match=r"need 3298.9 GB, but cpu has 1.0 GB.*4-bit"):
        archzoo.load(folder, "cpu", random_weights=True, quantize="fp8")


def test_fp8_activations_round_the_inputs_of_every_fp8_weight(tmp_path):
    """Most tokens agree closely. The rest met a value that lay between two FP8 numbers."""
    reference, prompts = (
        tiny_models.save(tmp_path, **SIZES),
        [tiny_models.tokens(2, i) for i in range(20)],
    )
    for layer in reference.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(fp8(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: fp8(inputs[0]))
    with archzoo.load(tmp_path, "cpu", quantize="fp8", activation_dtype="fp8") as model:
        ours = torch.cat(model.logits(prompts))
    errors = (ours - torch.cat([tiny_models.logits_of(reference, ids) for ids in prompts])).abs()
    assert (errors.amax(-1) < 1e-4).float().mean() >= 0.9


def test_fp8_activations_are_refused_where_they_cannot_work(checkpoint):
    tiny_models.refused(checkpoint, "needs FP8 weights", activation_dtype="fp8", quantize="int8")
    tiny_models.refused(checkpoint, "auto or fp8", activation_dtype="int8")
    tiny_models.refused(checkpoint, "deterministic", activation_dtype="fp8", deterministic=True)
