"""DeepSeek-V4 in its published storage, the size of its cache, and what it refuses."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.explain.report import explain
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.loader.blueprint import Blueprint
from archzoo.testing import module_of
from zoo import kit
from zoo.routed import DEEPSEEK_V4

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PUBLISHED_NAMES = {
    "model.hc_head.hc_": "hc_head_",
    "model.embed_tokens": "embed",
    "model.": "",
    "attn.norm": "attn.kv_norm",
}


def in_fp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).flatten(1).to(torch.uint8)
    return packed.view(torch.int8), scales[..., 0], (E2M1[codes] * scales).flatten(1)


def in_fp8(weight):
    grid = [-(-size // 128) for size in weight.shape]
    scales = 2 ** (torch.arange(grid[0] * grid[1]).view(grid) % 3 - 8.0)
    spread = scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@pytest.mark.slow
def test_fp8_with_fp4_experts_under_the_published_names(tmp_path):
    keys = DEEPSEEK_V4 | {"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128}
    keys |= {"head_dim": 64, "moe_intermediate_size": 128, "n_routed_experts": 4}
    reference = kit.build("deepseek_v4", **keys)
    reference.save_pretrained(tmp_path)
    plain = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    stored = dict(plain)
    for name in filter(re.compile(r"(w[qo]_[ab]|attn\.wkv|w[123])\.weight").search, list(plain)):
        stored[name], scales, plain[name] = (in_fp4 if ".experts" in name else in_fp8)(plain[name])
        stored[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    saved = json.loads((tmp_path / "config.json").read_text())
    rounded = type(reference).from_pretrained(kit.write(tmp_path, saved, plain))
    tokens = kit.ids(270)  # two of the large groups
    expected = kit.forward(rounded, tokens)

    stored = kit.renamed(stored, PUBLISHED_NAMES) | {"mtp.0.enorm.weight": torch.ones(256)}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    keys |= {"model_type": "deepseek_v4", "expert_dtype": "fp4"}
    keys |= {"quantization_config": fp8 | {"weight_block_size": [128, 128]}}
    with kit.load(kit.write(tmp_path, keys, stored), max_length=272) as model:
        kit.assert_close(model.logits([tokens])[0], expected)
        kit.assert_close(kit.decoded(model, (tokens, 250))[0], expected[249:-1])
        block = module_of(model).blocks[1]
        layers = block.mlp.gate_up, block.mlp.down, block.attn.qkv_a, *block.attn.o_a
        assert [layer.weight.kind for layer in layers] == ["mxfp4"] * 2 + ["fp8"] * 3


def test_a_table_may_name_an_expert_twice(tmp_path, monkeypatch):
    """As one of zeros does, with which transformers starts. The kernels need distinct experts."""
    reference = kit.build("deepseek_v4", **DEEPSEEK_V4 | {"num_hidden_layers": 1})
    table = reference.model.layers[0].mlp.gate.tid2eid
    table[::2], table[1::4, 2] = 0, table[1::4, 0]
    reference.save_pretrained(tmp_path)
    right, routed = TorchBackend.experts, []

    def experts(backend, x, norm, gate_up, down, act, routing, *rest, **options):
        routed.extend(routing.ids.tolist())
        return right(backend, x, norm, gate_up, down, act, routing, *rest, **options)

    monkeypatch.setattr(TorchBackend, "experts", experts)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))
    assert {len(set(ids)) for ids in routed} == {3}


def test_a_long_request_caches_little_more_than_its_compressed_keys(tmp_path):
    config = {"model_type": "deepseek_v4", "compress_ratios": [0, 0, *[4, 128] * 20, 4]}
    source = Source(kit.write(tmp_path, config))
    plan = CachePlan(Blueprint.read(source, None).module, torch.bfloat16, 1 << 20)
    compressed = 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128)
    assert (compressed, plan.slot_bytes, plan.windows.count(None)) == (6880, 8192, 1)


@pytest.mark.slow
def test_explain_lists_its_launches():
    source = Source(kit.ROOT / "benchmarks/shapes/deepseek-v4-flash-cut")
    assert "op: JointAttention" in str(explain(source, None, "bfloat16", None).schedule)


def test_an_fp8_kv_cache_is_refused(tmp_path):
    kit.write(tmp_path, DEEPSEEK_V4 | {"model_type": "deepseek_v4"})
    with pytest.raises(archzoo.Unsupported, match="kv_cache_dtype='fp8' does not apply"):
        kit.load(tmp_path, random_weights=True, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"compress_ratios": [8] * 43}, "compress_ratios"),
        ({"compress_ratios": [4]}, "compress_ratios has 1 entries"),
        ({"compress_rate_csa": 0}, "compress_rate_csa"),
        ({"o_groups": 7}, "o_groups is 7"),
        ({"index_head_dim": 32}, "index_head_dim is 32"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic'"),
    ],
)
def test_refused(tmp_path, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": "deepseek_v4"} | keys))
