"""Nemotron-H and Granite 4, from checkpoints as transformers and PEFT write them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.distributed.group import Gloo
from archzoo.layers.stateful import StateLayer
from archzoo.loader.blueprint import Blueprint
from archzoo_conformance import suite
from archzoo_nemotron.mamba2 import slot_width
from tensor_ranks import Threads, assert_outputs, everywhere, outputs
from zoo import kit

NEMOTRON = {key: value for key, value in kit.SIZES.items() if key != "num_hidden_layers"} | {
    "hybrid_override_pattern": "ME*M",
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
}
GRANITE = kit.SIZES | {
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 48,
    "attention_multiplier": 0.25,
}
CONFIGS = {"nemotron_h": NEMOTRON, "granitemoehybrid": GRANITE}


def saved(folder, model_type, **changes):
    """With slow decay, so that the state reaches far back."""
    reference = kit.build(model_type, **CONFIGS[model_type] | changes)
    for name, weight in reference.named_parameters():
        if name.endswith("A_log"):
            weight.sub_(4)
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_prompt_of_several_chunks(tmp_path, model_type):
    reference, tokens = saved(tmp_path, model_type), kit.ids(150)
    with kit.load(tmp_path, max_length=256) as model:
        kit.assert_close(model.logits([tokens])[0], kit.forward(reference, tokens))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_the_time_step_is_limited_in_decoding_too(tmp_path, model_type):
    reference = saved(tmp_path, model_type, time_step_limit=[0.4, 0.9])
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.parametrize("model_type", CONFIGS)
def test_every_layer_with_state_keeps_cuda_graphs(tmp_path, model_type):
    config = CONFIGS[model_type] | {"model_type": model_type}
    module = Blueprint.read(Source(kit.write(tmp_path, config)), None).module
    assert {m._captures for m in module.modules() if isinstance(m, StateLayer)} == {True}


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("nemotron_h", {"use_bias": True, "moe_latent_size": 24, "mlp_bias": True}),
        (
            "nemotron_h",
            {"n_groups": 4, "moe_intermediate_size": 30, "experts_implementation": "eager"},
        ),
        ("granitemoehybrid", {"mamba_proj_bias": True}),
    ],
    ids=["two groups", "four groups, whole experts", "one group"],
)
def test_four_ranks_however_few_the_groups(tmp_path, model_type, changes):
    reference = saved(tmp_path, model_type, **changes)
    weights = load_file(tmp_path / "model.safetensors")
    found = everywhere(Threads(), 4, tmp_path, outputs, kit.ids(20), list(weights))
    assert_outputs(found, reference, kit.ids(20), weights)


@pytest.mark.parametrize(("groups", "gathers"), [(2, 0), (1, 1)])
def test_a_rank_keeps_its_own_heads_and_gathers_only_for_a_shared_norm(
    tmp_path, monkeypatch, groups, gathers
):
    keys = {"model_type": "nemotron_h", "hybrid_override_pattern": "M", "n_groups": groups}
    calls = []

    def counted(method, group, tensor):
        if group.rank == 0 and tensor.is_floating_point():
            calls.append(method.__name__)
        return method(group, tensor)

    def work(model):
        model.generate([kit.ids(5)], 1)
        return model._engine.module.blocks[0].mixer.ssm._states()[0][0]

    for method in Gloo.all_reduce, Gloo.all_gather:
        spy = partial(counted, method)
        monkeypatch.setattr(Gloo, method.__name__, lambda *both, spy=spy: spy(*both))
    state = everywhere(
        Threads(), 2, kit.write(tmp_path, NEMOTRON | keys), work, random_weights=True
    )
    assert state == (4, slot_width(12, 8))
    assert calls == ["all_reduce", *["all_gather"] * gathers, "all_reduce", "all_gather"]


def test_a_tp_size_that_would_split_a_group_unevenly_is_refused(tmp_path):
    keys = {"model_type": "nemotron_h", "mamba_num_heads": 6, "n_groups": 3}
    with pytest.raises(archzoo.ArchzooError, match="cannot split this model's 3 heads or groups"):
        archzoo.load(kit.write(tmp_path, NEMOTRON | keys), "cpu", tensor_parallel=2)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_lora_on_the_input_projection(tmp_path, model_type):
    peft = pytest.importorskip("peft")
    reference = saved(tmp_path / "model", model_type)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["in_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference, lora).requires_grad_(False)
    adapted.save_pretrained(tmp_path / "adapter")
    with kit.load(tmp_path / "model", adapter=tmp_path / "adapter") as model:
        kit.assert_close(model.logits([kit.ids()])[0], kit.forward(adapted, kit.ids()))


def test_nemotron_omni_under_its_published_names(tmp_path):
    reference = saved(tmp_path, "nemotron_h")
    tensors = {
        f"language_model.{k}": v for k, v in load_file(tmp_path / "model.safetensors").items()
    }
    towers = "mlp1.0", "vision_model.radio_model", "sound_encoder.encoder", "sound_projection.norm"
    tensors |= {f"{name}.weight": torch.ones(1) for name in towers}
    config = {"model_type": "NemotronH_Nano_Omni_Reasoning_V3"}
    config |= {"architectures": [config["model_type"]]}
    kit.write(tmp_path, config | {"llm_config": NEMOTRON | {"model_type": "nemotron_h"}}, tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_the_published_shape_has_transformers_parameter_count():
    folder = kit.ROOT / "benchmarks/shapes/nemotron-3-nano-30b-a3b"
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    ours = Blueprint.read(Source(folder), None).module.parameters()
    assert sum(p.numel() for p in ours) == sum(t.numel() for t in theirs.values())


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("nemotron_h", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("nemotron_h", {"attention_bias": True}, "attention_bias"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": "M" * 5000}, "hybrid_override_pattern"),
        ("nemotron_h", {"layers_block_type": ["conv"]}, "layers_block_type"),
        ("nemotron_h", {"layers_block_type": []}, "layers_block_type"),
        ("nemotron_h", {"n_groups": 3}, "128 Mamba heads do not form 3"),
        ("nemotron_h", {"ssm_state_size": 512}, "1 to 256, not 512"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"llm_config": 3}, "_config must be an object"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "layer_types must have 32"),
        ("granitemoehybrid", {"mamba_d_head": 32}, "mamba_d_head"),
        ("granitemoehybrid", {"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_refused(tmp_path, model_type, keys, cause):
    with pytest.raises(archzoo.ArchzooError, match=rf"^config\.json.*{cause}"):
        archzoo.load(kit.write(tmp_path, {"model_type": model_type} | keys))


@pytest.mark.gpu
def test_heads_of_a_published_size_pass_the_engine_checks():
    """On sm_90 they take the prefill kernel in Gluon, for which the examples' are too small."""
    family = archzoo.architectures()["nemotron_h"]
    sizes = {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 128}
    example = {**family.examples[0], **sizes, "hybrid_override_pattern": "M-*M"}
    checks = ["prefill", "decode", "chunked", "ragged", "prefix", "greedy"]
    options = suite.Options(*suite.Options.available("cuda", ["triton"], ["bfloat16"]), only=checks)
    results = suite.run("nemotron_h", replace(family, examples=[example]), options)
    assert {found.check: found.status for found in results} == dict.fromkeys(checks, "passed")
