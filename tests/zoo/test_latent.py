"""DeepSeek-V3 and GLM-4.5 as they are published, and MLA under changing weights."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.convert import convert
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.kernels.specs import Packed
from archzoo.loader.blueprint import Blueprint
from archzoo.testing import module_of
from zoo import kit
from zoo.routed import DEEPSEEK, GLM

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def saved(folder, model_type="deepseek_v3", keys=DEEPSEEK, **changes):
    """The reference and its tensors. Its selection bias needs more bits than bfloat16 has."""
    reference = kit.build(model_type, **keys | changes)
    reference.get_buffer(BIAS).normal_(7, 0.2, generator=torch.Generator().manual_seed(1))
    reference.save_pretrained(folder)
    kit.write(folder, {"model_type": model_type} | keys | changes)
    return reference, {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(("model_type", "keys"), [("deepseek_v3", DEEPSEEK), ("glm4_moe", GLM)])
def test_the_mtp_layer_is_skipped_and_the_bias_stays_in_fp32(tmp_path, model_type, keys):
    reference, tensors = saved(tmp_path, model_type, keys)
    tensors |= {k.replace("layers.1.", "layers.2."): v for k, v in tensors.items()}
    tensors["model.layers.2.eh_proj.weight"] = torch.zeros(64, 128)
    config = {"model_type": model_type} | keys
    kit.assert_matches(kit.write(tmp_path, config, tensors), reference)
    with kit.load(tmp_path, dtype="bfloat16") as model:
        assert torch.equal(model.get_weight(BIAS), tensors[BIAS])
        model.update_weights({BIAS: tensors[BIAS] + 1e-3})
        assert torch.equal(model.get_weight(BIAS), tensors[BIAS] + 1e-3)
    with pytest.raises(archzoo.ArchzooError, match=r"nothing uses: model\.layers\.2\."):
        kit.load(kit.write(tmp_path, config | {"num_nextn_predict_layers": 0}))


def test_converting_to_16_bits_leaves_the_router_in_fp32(tmp_path):
    _, tensors = saved(tmp_path / "source")
    convert(Source(tmp_path / "source"), tmp_path / "copy", None, "bfloat16", 10**9)
    copied = load_file(tmp_path / "copy/model.safetensors")
    for name in (name for name in tensors if ".mlp.gate." in name):
        assert torch.equal(copied.pop(name), tensors[name])
    assert {tensor.dtype for tensor in copied.values()} == {torch.bfloat16}


def test_kimi_k2_is_deepseek_v3_under_another_name(tmp_path):
    keys = DEEPSEEK | {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
    reference, _ = saved(tmp_path, keys=keys)
    kit.write(
        tmp_path, keys | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    )
    kit.assert_matches(tmp_path, reference)


def test_the_published_shape_caches_576_values_for_each_token_and_layer():
    module = Blueprint.read(Source(kit.ROOT / "benchmarks/shapes/deepseek-v3-cut"), None).module
    plan = CachePlan(module, torch.bfloat16, 4096)
    caches = plan.allocate(64, 0, torch.device("cpu")).values()
    assert [cache.keys.numel() + cache.values.numel() for cache in caches] == [64 * 576] * 5
    assert plan.nbytes(64, 0) == 64 * 576 * 5 * 2


def test_block_wise_fp8_with_ragged_blocks(tmp_path):
    """As published, `kv_a` ends in half a block of rows, and shares one matrix with `q_a`."""
    wide = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 256, "qk_rope_head_dim": 64}
    wide |= {"intermediate_size": 192, "moe_intermediate_size": 128, "v_head_dim": 64}
    reference, tensors = saved(tmp_path, **wide)
    stored = dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name]
        codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
        scales = torch.empty([-(-size // 128) for size in weight.shape])
        for i, j in torch.ones_like(scales).nonzero().tolist():
            block = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
            scales[i, j] = weight[block].abs().max() / 448 * (1 + i + 2 * j)
            codes[block] = (weight[block] / scales[i, j]).to(codes.dtype)
            weight[block] = codes[block].float() * scales[i, j]
        stored |= {name: codes, f"{name}_scale_inv": scales}
    stored |= {k.replace("layers.1.", "layers.2."): v for k, v in stored.items()}
    config = json.loads((tmp_path / "config.json").read_text())
    reference = type(reference).from_pretrained(kit.write(tmp_path, config, tensors))
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config["quantization_config"] = fp8 | {"weight_block_size": [128, 128]}
    kit.assert_gives(kit.write(tmp_path, config, stored), kit.forward(reference, kit.ids()))
    with kit.load(tmp_path) as model:
        block = module_of(model).blocks[1]
        for layer in block.attn.qkv_a, block.attn.kv_b, block.mlp.gate_up, block.mlp.down:
            assert isinstance(layer.weight, Packed)


@pytest.mark.filterwarnings("ignore:::peft")
def test_lora_and_new_weights_reach_the_absorbed_matrices(tmp_path):
    peft = pytest.importorskip("peft")
    reference, _ = saved(tmp_path)
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(reference), settings).eval().requires_grad_(False)
    adapted.save_pretrained(tmp_path / "adapter")
    with kit.load(tmp_path, adapter=tmp_path / "adapter") as model:
        expected = kit.forward(adapted, kit.ids())
        kit.assert_close(model.logits([kit.ids()])[0], expected)
        kit.assert_close(kit.decoded(model, (kit.ids(), 36))[0], expected[35:-1])
        model.set_adapter(None)
        name = "model.layers.0.self_attn.kv_b_proj.weight"
        model.update_weights({name: reference.get_parameter(name).neg_()})
        kit.assert_close(model.logits([kit.ids()])[0], kit.forward(reference, kit.ids()))


def test_an_fp8_kv_cache_rounds_the_latent_and_the_rope_key(tmp_path):
    """The first token has one key, so only the rounding of its latent shows."""
    reference, _ = saved(tmp_path)
    exact = kit.forward(reference, kit.ids())
    for layer in reference.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(
            lambda _, __, latent: latent.to(torch.float8_e4m3fn).float()
        )
    with kit.load(tmp_path, kv_cache_dtype="fp8") as model:
        [ours] = model.logits([kit.ids()])
    kit.assert_close(ours[0], kit.forward(reference, kit.ids())[0])
    assert 1e-3 < ((ours - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_group": 7}, "256 experts do not form 7"),
        ({"topk_group": 9}, "9 of 8 groups"),
        ({"num_experts_per_tok": 129}, "129 experts within 4 groups of 32"),
        ({"kv_lora_rank": 2048}, "kv_rank is 2048"),
        ({"qk_rope_head_dim": 63}, "RoPE cannot rotate 63"),
    ],
)
def test_refused(tmp_path, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": "deepseek_v3"} | keys))
