"""Kimi Linear and Ling 3, from checkpoints as transformers and their makers write them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.distributed.group import Gloo
from archzoo.kernels.specs import Packed
from archzoo.layers.stateful import StateLayer
from archzoo.loader.blueprint import Blueprint
from archzoo.testing import module_of
from tensor_ranks import Threads, assert_outputs, everywhere, outputs
from zoo import kit
from zoo.routed import KIMI_LINEAR, LING3
from zoo.test_fp8_releases import publish

CONFIGS = {"kimi_linear": KIMI_LINEAR, "bailing_hybrid": LING3}
both = pytest.mark.parametrize("model_type", CONFIGS)


def saved(folder, model_type, **changes):
    """Channels range from slow decay, so that the state reaches far back, to very fast."""
    reference = kit.build(model_type, **CONFIGS[model_type] | changes)
    for name, weight in reference.named_parameters():
        if name.endswith("dt_bias"):
            weight.copy_(torch.linspace(-6, 30, len(weight)) % 37 - 8)
    reference.save_pretrained(folder)
    return reference, {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


@both
def test_a_prompt_of_several_chunks_under_the_makers_names(tmp_path, model_type):
    """transformers saves one name for both kinds of layer where the makers have two."""
    (reference, tensors), tokens = saved(tmp_path, model_type), kit.ids(150)
    names = {"0.block_sparse_moe.": "0.mlp.", "0.attention.dense": "0.attention.o_proj"}
    published = kit.renamed(tensors, names)
    assert published.keys() != tensors.keys()
    kit.write(tmp_path, CONFIGS[model_type] | {"model_type": model_type}, published)
    with kit.load(tmp_path, max_length=256) as model:
        kit.assert_close(model.logits([tokens])[0], kit.forward(reference, tokens))
        assert {m._captures for m in module_of(model).modules() if isinstance(m, StateLayer)} == {
            True
        }


@both
@pytest.mark.sample(1)
def test_four_ranks(tmp_path, model_type):
    reference, weights = saved(tmp_path, model_type)
    found = everywhere(Threads(), 4, tmp_path, outputs, kit.ids(20), list(weights))
    assert_outputs(found, reference, kit.ids(20), weights)


@both
@pytest.mark.sample(1)
def test_a_rank_keeps_its_own_heads_and_gathers_only_the_logits(tmp_path, monkeypatch, model_type):
    gather, gathered = Gloo.all_gather, []

    def counted(group, tensor):
        gathered.extend([tensor] * (group.rank == 0 and tensor.is_floating_point()))
        return gather(group, tensor)

    def work(model):
        model.generate([kit.ids(5)], 1)
        return module_of(model).blocks[0].attn.rule._states()[0][0]

    monkeypatch.setattr(Gloo, "all_gather", counted)
    kit.write(tmp_path, CONFIGS[model_type] | {"model_type": model_type})
    state = everywhere(Threads(), 2, tmp_path, work, random_weights=True)
    assert (state, len(gathered)) == ((4 if model_type == "kimi_linear" else 2, 12, 12), 1)


@both
@pytest.mark.slow
def test_block_wise_fp8_stays_packed(tmp_path, model_type):
    keys = CONFIGS[model_type] | {"hidden_size": 256, "moe_intermediate_size": 128}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    expected = publish(tmp_path, kit.build(model_type, **keys), keys, fp8, "weight_scale_inv")
    kit.assert_gives(tmp_path, expected)
    with kit.load(tmp_path) as model:
        first, second = module_of(model).blocks
        layers = first.attn.qkv, first.attn.f, first.attn.o, second.mlp.gate_up, second.mlp.down
        assert all(isinstance(layer.weight, Packed) for layer in layers)


def test_the_published_shape_has_transformers_parameter_count():
    folder = kit.ROOT / "benchmarks/shapes/kimi-linear-48b-a3b-cut"
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    ours = Blueprint.read(Source(folder), None).module.parameters()
    assert sum(p.numel() for p in ours) == sum(t.numel() for t in theirs.values())


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi_linear", {"linear_attn_config": {"head_dim": 512}}, "1 to 256, not 512"),
        (
            "kimi_linear",
            {"linear_attn_config": {"kda_layers": [0], "full_attn_layers": []}},
            "1 to",
        ),
        ("kimi_linear", {"layer_types": ["linear_attention"]}, "layer_types"),
        (
            "bailing_hybrid",
            {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "yarn"}},
            "partial",
        ),
        ("bailing_hybrid", {"architectures": ["BailingMoeV2_5ForCausalLM"]}, "Ling 2.5"),
        ("bailing_hybrid", {"no_kda_lora": False}, "no_kda_lora"),
        ("bailing_hybrid", {"use_mla_nope": True}, "use_mla_nope"),
        (
            "bailing_hybrid",
            {"gated_attention_proj_granularity_type": "element_wise"},
            "granularity",
        ),
        ("bailing_hybrid", {"score_function": "softmax"}, "score_function"),
        ("bailing_hybrid", {"kda_lower_bound": 1.0}, "kda_lower_bound"),
        ("bailing_hybrid", {"layer_group_size": 0}, "layer_group_size"),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [7.0]}, "expert_swiglu_limit_list"),
    ],
)
def test_refused(tmp_path, model_type, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": model_type} | keys))
