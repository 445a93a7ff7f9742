"""Families that are published in FP8, with each maker's scales and `quantization_config`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from archzoo.kernels.specs import Packed
from archzoo.testing import module_of
from zoo import kit
from zoo.routed import HY3, MINIMAX
from zoo.test_mamba2 import NEMOTRON

KEPT = "gate.", "vision", "weights_proj", "hc_fn"
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
VISION |= {"num_attention_heads": 1, "patch_size": 2, "image_size": 4}


def publish(folder, reference, keys, quantization, scale_name, input_scale_name=None):
    """The model in FP8, and the logits that transformers gives for its rounded weights."""
    reference.save_pretrained(folder)
    plain = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    stored, block = dict(plain), quantization["weight_block_size"]
    for name, weight in plain.items():
        if weight.ndim != 2 or ".layers." not in name or any(part in name for part in KEPT):
            continue
        grid = [-(-size // 128) for size in weight.shape] if block else []
        scales = torch.ones(grid).flatten().cumsum(0).view(grid) * weight.abs().max() / 448
        scales = spread = scales if block else scales.bfloat16()
        if block:
            spread = scales.kron(torch.ones(block))[: weight.shape[0], : weight.shape[1]]
        stored[name] = (weight / spread.float()).to(torch.float8_e4m3fn)
        plain[name] = stored[name].float() * spread.float()
        stored[name.replace("weight", scale_name)] = scales
        if input_scale_name:
            stored[name.replace("weight", input_scale_name)] = torch.tensor(0.5)
    saved = json.loads((folder / "config.json").read_text())
    rounded = type(reference).from_pretrained(kit.write(folder, saved, plain))
    expected = kit.forward(rounded, kit.ids())
    names = {name: saved[name] for name in ("model_type", "architectures")}
    kit.write(folder, names | keys | {"quantization_config": quantization}, stored)
    return expected


def assert_stays_packed(folder):
    with kit.load(folder) as model:
        block = module_of(model).blocks[1]
        assert isinstance(block.mlp.gate_up.weight, Packed)
        assert isinstance(block.mlp.down.weight, Packed)


def test_minimax_m2_has_a_scale_for_each_block(tmp_path):
    keys = MINIMAX | {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64}
    fp8 = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "activation_scheme": "dynamic"}
    fp8 |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["gate", "lm_head"]}
    expected = publish(tmp_path, kit.build("minimax_m2", **keys), keys, fp8, "weight_scale_inv")
    kit.assert_gives(tmp_path, expected)
    assert_stays_packed(tmp_path)


def test_hy3_has_a_scale_for_each_matrix_and_an_mtp_layer(tmp_path):
    reference = kit.build("hy_v3", **HY3)
    expected = publish(tmp_path, reference, HY3, STATIC, "weight_scale", "input_scale")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {k.replace("layers.1.", "layers.2."): v for k, v in tensors.items()}
    kit.write(tmp_path, json.loads((tmp_path / "config.json").read_text()), tensors)
    kit.assert_gives(tmp_path, expected)
    assert_stays_packed(tmp_path)


def test_nemotron_h_has_one_scale_for_a_projection_that_archzoo_holds_as_two(tmp_path):
    reference = kit.build("nemotron_h", **NEMOTRON)
    expected = publish(tmp_path, reference, NEMOTRON, STATIC, "weight_scale", "input_scale")
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        mamba, moe = (block.mixer for block in module_of(model).blocks[:2])
        layers = mamba.xbc, mamba.zdt, moe.experts.gate_up, moe.experts.down
        assert all(isinstance(layer.weight, Packed) for layer in layers)


@pytest.mark.filterwarnings("ignore:loading the language model alone")
@pytest.mark.parametrize("tied", [{}, {"tie_word_embeddings": False}], ids=["tied", "untied"])
def test_ministral3_is_in_a_multimodal_wrapper(tmp_path, tied):
    text = kit.MINISTRAL3 | {"model_type": "ministral3"}
    keys = {"text_config": text, "vision_config": VISION} | tied
    config = transformers.Mistral3Config(**json.loads(json.dumps(keys)), image_token_index=97)
    reference = kit.randomized(transformers.Mistral3ForConditionalGeneration(config))
    expected = publish(tmp_path, reference, keys, STATIC, "weight_scale_inv", "activation_scale")
    kit.assert_gives(tmp_path, expected)
    assert_stays_packed(tmp_path)
