"""Hy4, from checkpoints as transformers and its maker write them, and across ranks."""

import pytest
from safetensors.torch import load_file

import archzoo
from archzoo.kernels.specs import Packed
from archzoo.testing import module_of
from tensor_ranks import Threads, assert_outputs, everywhere, outputs
from zoo import kit
from zoo.routed import HY4
from zoo.test_fp8_releases import publish
from zoo.test_sparse import FP8, logits_of


def saved(folder):
    reference = kit.build("hy_v4", **HY4)
    reference.save_pretrained(folder)
    return reference, {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def test_the_makers_names_and_an_mtp_layer(tmp_path):
    reference, tensors = saved(tmp_path)
    names = {f"hc_pre.hc_{part}_layer": f"hc_{part}_layer.hc_pre" for part in ("attn", "mlp")}
    names |= {"hc_pre.hc_head": "hc_head", "mlp.linear_gate": "mlp.gate_proj"}
    tensors = kit.renamed(tensors, names | {"experts.linear_gate": "experts.gate_proj"})
    assert "model.layers.1.hc_mlp_layer.hc_pre.hc_fn" in tensors
    tensors["model.mtp_layers.0.eh_proj.weight"] = tensors["lm_head.weight"]
    kit.write(tmp_path, HY4 | {"model_type": "hy_v4"}, tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.slow
def test_each_rank_has_its_own_sinks_and_gates(tmp_path):
    reference, weights = saved(tmp_path)
    found = everywhere(Threads(), 4, tmp_path, outputs, kit.ids(20), list(weights))
    assert_outputs(found, reference, kit.ids(20), weights)


@pytest.mark.slow
def test_a_pipeline_sends_the_streams_and_a_choice_of_keys(tmp_path, local_ranks):
    reference, _ = saved(tmp_path)
    for found in local_ranks.run(logits_of, tmp_path, {"pipeline_parallel": 2}, count=2):
        kit.assert_close(found, kit.forward(reference, kit.ids()))


@pytest.mark.slow
def test_block_wise_fp8_stays_packed(tmp_path):
    keys = HY4 | {"hidden_size": 256, "q_lora_rank": 128}
    expected = publish(tmp_path, kit.build("hy_v4", **keys), keys, FP8, "weight_scale_inv")
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        assert isinstance(module_of(model).blocks[0].attn.qkv_a.weight, Packed)


@pytest.mark.parametrize(
    "keys",
    [
        {"enable_ihc": False},
        {"gated_mla": False},
        {"gating_type": "headwise"},
        {"learnable_sink": False},
        {"swiglu_limit": 0},
        {"hc_mult": 17},
        {"indexer_types": ["shared"] * 34},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_refused(tmp_path, keys):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{next(iter(keys))}"):
        archzoo.load(kit.write(tmp_path, {"model_type": "hy_v4"} | keys))
