"""The families with an indexer: as they are published, and under the engine's other features."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.engine.kv_cache.layout import CachePlan
from archzoo.engine.runner import cuda_graphs
from archzoo.explain.report import explain
from archzoo.kernels.specs import Packed
from archzoo.layers import indexer
from archzoo.loader.blueprint import Blueprint
from archzoo.testing import module_of
from archzoo_minimax.indexer import BlockIndexer
from zoo import kit
from zoo.routed import DEEPSEEK_V32, GLM_DSA, MINIMAX_M3
from zoo.test_fp8_releases import publish

FAMILIES = {"deepseek_v32": DEEPSEEK_V32, "glm_moe_dsa": GLM_DSA, "minimax_m3_vl_text": MINIMAX_M3}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}


def saved(folder, model_type):
    reference = kit.build(model_type, **FAMILIES[model_type])
    reference.save_pretrained(folder)
    return reference


@pytest.mark.sample("minimax_m3_vl_text")
@pytest.mark.parametrize("model_type", FAMILIES)
def test_attention_patterns_are_zero_at_the_dropped_keys(tmp_path, model_type):
    reference = saved(tmp_path, model_type)
    expected = reference(torch.tensor([kit.ids()]), output_attentions=True).attentions[-1][0]
    assert expected[:, -1].count_nonzero(-1).max() <= 12
    with kit.load(tmp_path, max_batch_tokens=18) as model:
        kit.assert_close(model.activations([kit.ids()], "attention_pattern")[0][-1], expected)


def test_a_step_with_many_scores_takes_a_few_rows_at_a_time(tmp_path, monkeypatch):
    reference, prompts = saved(tmp_path, "deepseek_v32"), [kit.ids(21, 1), kit.ids()]
    monkeypatch.setattr(indexer, "MAX_SCORES", 1)
    with kit.load(tmp_path) as model:
        for prompt, logits in zip(prompts, model.logits(prompts), strict=True):
            kit.assert_close(logits, kit.forward(reference, prompt))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_rejected_drafts_leave_no_index_keys(tmp_path, model_type):
    saved(tmp_path / "target", model_type)
    kit.build(model_type, **FAMILIES[model_type] | {"rope_theta": 80}).save_pretrained(tmp_path)
    found = []
    for options in {}, {"draft": tmp_path}:
        with kit.load(tmp_path / "target", **options) as model:
            found += [c.token_ids for c in model.generate([kit.ids(20)], 30, temperature=0)]
    assert found[0] == found[1]


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_draft_runs_in_graphs_only_if_its_indexer_has_a_kernel(tmp_path, monkeypatch, has_kernel):
    saved(tmp_path, "minimax_m3_vl_text")
    if not has_kernel:
        monkeypatch.delattr(BlockIndexer, "kernel")
    graphed = set()

    def run(key, step, edit):
        graphed.add(key[0][0])
        step()

    with kit.load(tmp_path, draft=tmp_path) as model:
        runner = model._engine.runner
        monkeypatch.setattr(runner, "graphs", SimpleNamespace(run=run))
        monkeypatch.setattr(runner.backend, "captures", lambda shape: True)
        monkeypatch.setattr(cuda_graphs, "pad", lambda shape: shape)
        model.generate([kit.ids(20)], 3, temperature=0)
    assert "forward" in graphed and ("draft" in graphed) == has_kernel


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pipeline_may_cut_before_a_block_that_reuses_a_choice(tmp_path, local_ranks, dtype):
    saved(tmp_path, "glm_moe_dsa")
    alone = logits_of(tmp_path, {"dtype": dtype})
    options = {"dtype": dtype, "pipeline_parallel": 2}
    assert Blueprint.read(Source(tmp_path), None).config.reuses(2)
    for found in local_ranks.run(logits_of, tmp_path, options, count=2):
        kit.assert_close(found, alone)


def logits_of(folder, options):
    with kit.load(folder, deterministic=True, **options) as model:
        return model.logits([kit.ids()])[0]


@pytest.mark.slow
def test_deepseek_v32_in_fp8(tmp_path):
    keys = DEEPSEEK_V32 | {"hidden_size": 256, "q_lora_rank": 128, "moe_intermediate_size": 128}
    expected = publish(tmp_path, kit.build("deepseek_v32", **keys), keys, FP8, "weight_scale_inv")
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        own = module_of(model).blocks[0].attn.indexer
        assert isinstance(own.q.weight, Packed) and isinstance(own.k.weight, Packed)


@pytest.mark.filterwarnings("ignore:loading the language model alone")
def test_minimax_m3_from_its_wrapper(tmp_path):
    vision = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    keys = {"text_config": MINIMAX_M3, "vision_config": vision | {"num_attention_heads": 1}}
    config = transformers.MiniMaxM3VLConfig(**json.loads(json.dumps(keys)), projector_hidden_size=8)
    reference = kit.randomized(transformers.MiniMaxM3SparseForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    assert b"block_sparse_moe.experts.0.w1" in (tmp_path / "model.safetensors").read_bytes()
    kit.write(tmp_path, keys | {"model_type": "minimax_m3_vl"})
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.slow
def test_minimax_m3_in_mxfp8(tmp_path):
    keys = MINIMAX_M3 | {"dense_intermediate_size": 96, "shared_intermediate_size": 64}
    reference = kit.build("minimax_m3_vl_text", **keys)
    reference.save_pretrained(tmp_path)
    plain = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    stored, config = dict(plain), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        groups = plain[name].unflatten(1, (-1, 32))
        powers = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
        codes = (groups / powers.exp2()).to(torch.float8_e4m3fn)
        stored |= {name: codes.flatten(1), f"{name}_scale_inv": (powers[..., 0] + 127).byte()}
        plain[name] = (codes.float() * powers.exp2()).flatten(1)
    rounded = type(reference).from_pretrained(kit.write(tmp_path, config, plain))
    expected = kit.forward(rounded, kit.ids())
    config["quantization_config"] = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    kit.assert_gives(kit.write(tmp_path, config, stored), expected)
    with kit.load(tmp_path) as model:
        assert module_of(model).blocks[1].attn.indexer.k.weight.group == 32


def test_the_published_shape_caches_an_index_key_beside_each_latent():
    source = Source(kit.ROOT / "benchmarks/shapes/deepseek-v32-fp8-cut")
    plan = CachePlan(Blueprint.read(source, None).module, torch.bfloat16, 4096)
    assert (plan.windows, plan.slot_bytes) == ([None], 5 * (576 + 128) * 2)
    report = explain(source, None, "bfloat16", None)
    assert report.memory.cache_bytes_per_token == plan.slot_bytes
    assert "top 2048" in str(report.schedule)


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk"),
        ("deepseek_v32", {"index_head_dim": 32}, "index_head_dim is 32"),
        ("deepseek_v32", {"index_n_heads": 256}, "up to 128 heads"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 61}, "layer_types"),
        ("glm_moe_dsa", {"index_topk_pattern": "S" * 78}, "index_topk_pattern, block 0 reuses"),
        ("glm_moe_dsa", {"index_topk_pattern": "FX" * 39}, "index_topk_pattern"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types has 1 entries"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("minimax_m3_vl_text", MINIMAX_M3 | {"num_key_value_heads": 4}, "index_n_heads is 2"),
        ("minimax_m3_vl_text", MINIMAX_M3 | {"head_dim": 64}, "index_head_dim is 16"),
        ("minimax_m3_vl_text", {"sparse_attention_config": {"sparse_init_block": 1}}, "init_block"),
    ],
)
def test_refused(tmp_path, model_type, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": model_type} | keys))
