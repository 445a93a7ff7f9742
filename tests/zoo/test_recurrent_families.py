"""What the suite cannot see of MiniMax, OLMo Hybrid, xLSTM and the Zambas."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.minimax import modeling_minimax
from transformers.models.phi3 import modeling_phi3

import archzoo
from archzoo import testing
from archzoo.checkpoint.source import Source
from archzoo.explain.report import explain
from zoo import kit, published


def build(model_type, **changes):
    return kit.build(model_type, **published.KEYS[model_type][1] | changes)


def test_minimax_as_published_has_no_decays_and_rotates_a_part_of_each_head(tmp_path, monkeypatch):
    """transformers ignores `rotary_dim`, so it borrows Phi-3's partial RoPE here."""
    reference = build("minimax")
    monkeypatch.setattr(
        modeling_minimax, "apply_rotary_pos_emb", modeling_phi3.apply_rotary_pos_emb
    )
    reference.model.rotary_emb.inv_freq = 100.0 ** -(torch.arange(4) / 4)
    tensors = dict(reference.named_parameters())
    kit.write(tmp_path, reference.config.to_dict() | {"rotary_dim": 8}, tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.sample(1)
@pytest.mark.parametrize("value_size", [24, 5, 12])
def test_olmo_hybrid_with_a_convolution_for_each_of_q_k_and_v(tmp_path, value_size):
    """The same names hold equal thirds when transformers saves it."""
    reference = build("olmo_hybrid", linear_value_head_dim=value_size)
    expected, tensors = kit.forward(reference, kit.ids()), reference.state_dict()
    reference.save_pretrained(tmp_path)
    kit.assert_gives(tmp_path, expected)
    whole = tensors.pop("model.layers.0.linear_attn.conv1d.weight")
    for part, weight in zip("qkv", whole.split([48, 48, 4 * value_size]), strict=True):
        tensors[f"model.layers.0.linear_attn.{part}_conv1d.weight"] = weight
    kit.assert_gives(kit.write(tmp_path, reference.config.to_dict(), tensors), expected)


def test_xlstm_with_only_its_published_names_for_width_and_depth(tmp_path):
    reference, (name, keys) = build("xlstm"), published.KEYS["xlstm"]
    config = {k: v for k, v in keys.items() if k not in ("hidden_size", "num_hidden_layers")}
    config |= {"architectures": [name], "chunkwise_kernel": "chunkwise--triton_xl_chunk"}
    kit.write(tmp_path, config | {"model_type": "xlstm"}, reference.state_dict())
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.parametrize("model_type", ["zamba", "zamba2"])
def test_a_shared_transformer_is_held_and_saved_once(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path / "theirs")
    with kit.load(tmp_path / "theirs") as model:
        held = sum(weight.numel() for weight in testing.module_of(model).parameters())
        exported = testing.exported(model, 0)
    assert held == reference.num_parameters()
    assert exported.keys() == load_file(tmp_path / "theirs/model.safetensors").keys()


def test_explain_counts_a_shared_layer_in_each_block_that_runs_it(tmp_path):
    kit.write(tmp_path, {"model_type": "zamba", "num_hidden_layers": 14})
    schedule = explain(Source(tmp_path), None, "bfloat16", None).schedule
    [hybrid] = [stage for stage in schedule if "shared.o" in stage.launches]
    assert hybrid.blocks == [2, 7, 13]
    assert hybrid.launches.count("shared.o") == 1


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("minimax", {"postnorm": False}, "postnorm"),
        ("minimax", {"head_dim": 512}, "head_dim"),
        ("olmo_hybrid", {"linear_num_key_heads": 3}, "3 key heads"),
        ("xlstm", {"num_heads": 3}, "num_heads"),
        ("xlstm", {"qk_dim_factor": 16}, "qk_dim_factor"),
        ("zamba", {"n_mamba_heads": 3}, "n_mamba_heads"),
        ("zamba2", {"layers_block_type": None}, "layers_block_type"),
        ("zamba2", {"hidden_act": "relu2"}, "hidden_act"),
    ],
)
def test_refusals(tmp_path, model_type, keys, named):
    kit.write(tmp_path, published.KEYS[model_type][1] | {"model_type": model_type} | keys)
    with pytest.raises(archzoo.Unsupported, match=named):
        kit.load(tmp_path, random_weights=True)
