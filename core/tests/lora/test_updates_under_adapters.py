"""An update goes beneath the adapter: the result is what PEFT makes of the new base."""

import copy

import pytest
import torch
from peft import PeftModel

import archzoo
import quantised_models
import tiny_models
from archzoo import ArchzooError, ArchzooWarning
from archzoo.testing import module_of
from peft_adapters import train
from tensor_ranks import Threads, everywhere
from tiny_models import VOCAB, assert_logits_match, close, logits_of, tokens

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:the adapter is merged")
IDS = tokens(20)
TABLES = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
MLA = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
CASES = {
    "experts": ({"model_type": "mixtral"}, {"target_modules": ["q_proj"], **EXPERTS}),
    "whole experts on each rank": (
        {"model_type": "mixtral", "intermediate_size": 13, "experts_implementation": "eager"},
        {"target_modules": [], **EXPERTS},
    ),
    "transposed experts": (
        {"model_type": "gpt_oss", "num_local_experts": 5, "head_dim": 8},
        EXPERTS,
    ),
    "saved experts": (
        {"model_type": "mixtral"},
        {"target_modules": ["q_proj"], "modules_to_save": ["1.mlp"]},
    ),
    "part of a fused bias": (
        {"model_type": "qwen2"},
        {"target_modules": ["q_proj"], "bias": "lora_only"},
    ),
    "saved modules": (
        {},
        {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "lm_head", "norm"]},
    ),
    "DoRA": (
        {"attention_bias": True, "mlp_bias": True},
        {"target_modules": [*TABLES, "v_proj", "o_proj", "up_proj", "down_proj"], "use_dora": True},
    ),
    "DoRA on GPT-2": ({"model_type": "gpt2"}, {"use_dora": True}),
    "DoRA on MLA": (MLA, {"target_modules": ["kv_b_proj", "q_a_proj", "o_proj"], "use_dora": True}),
    "DoRA on tied tables": (TIED, {"target_modules": TABLES, "use_dora": True}),
    "DoRA on a scaled embedding": (
        {"model_type": "gemma2", "head_dim": 8},
        {"target_modules": TABLES[:1], "use_dora": True},
    ),
    "a saved head of a tied pair": (TIED, {"modules_to_save": ["lm_head"]}),
    "a saved embedding of a tied pair": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "trained tokens": (
        {},
        {"trainable_token_indices": {"embed_tokens": IDS[:3], "lm_head": [5, 300]}},
    ),
    "trained tokens, tied": (TIED, {"trainable_token_indices": IDS[:3]}),
    "more tokens, tied": (TIED, {"vocab": VOCAB + 30, "embeddings": True}),
}


def on_top_of(base, adapter, vocab=None):
    base = copy.deepcopy(base)
    if vocab is not None:
        base.resize_token_embeddings(vocab, mean_resizing=False)
    return PeftModel.from_pretrained(base, adapter).eval().requires_grad_(False)


def check_an_update(tmp_path, case, run):
    config, options = CASES[case]
    base, newer = tiny_models.save(tmp_path / "base", **config), tiny_models.build(seed=1, **config)
    adapted, state = train(tmp_path / "lora", base, **options), newer.state_dict()
    train(
        tmp_path / "other",
        base,
        target_modules="all-linear" if "gpt2" in str(config) else ["o_proj"],
    )

    def work(model):
        logits = []
        for step, argument in [
            (model.set_adapter, tmp_path / "lora"),
            (model.update_weights, state),
            (model.set_adapter, tmp_path / "other"),
            (model.set_adapter, None),
        ]:
            step(argument)
            logits += model.logits([IDS])
            if argument is state:
                weights = {name: model.get_weight(name) for name in state}
        return logits, weights

    logits, weights = run(work)
    both = on_top_of(newer, tmp_path / "lora", options.get("vocab"))
    expected = adapted, both, on_top_of(newer, tmp_path / "other"), newer
    for found, reference in zip(logits, expected, strict=True):
        close(found, logits_of(reference, IDS))
    torch.testing.assert_close(weights, dict(state), atol=0, rtol=0)


@pytest.mark.sample("experts", "part of a fused bias", "saved modules", "DoRA", "DoRA on MLA")
@pytest.mark.parametrize("case", CASES)
def test_an_update_shows_under_the_adapter_and_after_it(tmp_path, case):
    check_an_update(tmp_path, case, lambda work: work(archzoo.load(tmp_path / "base", "cpu")))


@pytest.mark.sample("DoRA-TP", "experts-PP", "trained tokens, tied-TP")
@pytest.mark.parametrize("stages", [1, 2], ids=["TP", "PP"])
@pytest.mark.parametrize("case", CASES)
def test_on_ranks(tmp_path, case, stages):
    sizes = {"tensor_parallel": 2 // stages, "pipeline_parallel": stages}
    check_an_update(
        tmp_path, case, lambda work: everywhere(Threads(), 2, tmp_path / "base", work, **sizes)
    )


@pytest.mark.parametrize("case", ["experts", "DoRA on tied tables"])
def test_one_stored_tensor_at_a_time_and_in_place(tmp_path, case):
    """Mixtral stores each expert apart, and a tied pair is stored once."""
    config, options = CASES[case]
    train(tmp_path / "lora", tiny_models.save(tmp_path / "base", **config), **options)
    newer = tiny_models.save(tmp_path / "newer", seed=1, **config)
    model = archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path / "lora")
    addresses = [weight.data_ptr() for weight in module_of(model).parameters()]
    with tiny_models.editing_weights(tmp_path / "newer") as tensors:
        for name, tensor in tensors.items():
            model.update_weights({name: tensor})
    assert_logits_match(model, on_top_of(newer, tmp_path / "lora"))
    assert [weight.data_ptr() for weight in module_of(model).parameters()] == addresses


def test_dora_on_a_quantised_base(tmp_path):
    base, config = tmp_path / "base", {"quant_method": "awq", "group_size": 32}
    quantised_models.save(base)
    reference = quantised_models.requantise(base, config, lambda _, w: quantised_models.awq(w))
    options = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["k_proj"]}
    adapted = train(tmp_path / "lora", reference, use_dora=True, **options)

    def work(model):
        name = "model.layers.0.self_attn.v_proj.weight"
        with pytest.raises(ArchzooError, match=r"v_proj\.weight is quantised"):
            model.update_weights({name: reference.state_dict()[name]})
        return model.logits([IDS])[0]

    for ranks in 1, 2:
        found = everywhere(Threads(), ranks, base, work, adapter=tmp_path / "lora")
        close(found, logits_of(adapted, IDS))


@pytest.mark.parametrize("case", ["DoRA on tied tables", "trained tokens, tied"])
def test_shared_tables_stay_beneath_each_models_adapter(tmp_path, case):
    config, options = CASES[case]
    base = tiny_models.save(tmp_path / "base", **config)
    train(tmp_path / "lora", base, **options)
    plain = archzoo.load(tmp_path / "base", "cpu")
    adapted = archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path / "lora")
    embed, head = plain.get_embed_and_head()
    with pytest.raises(ArchzooError, match="tied or untied"):
        adapted.set_embed_and_head(embed, head.clone())
    adapted.set_embed_and_head(embed, head)
    table = base.model.embed_tokens.weight
    for model in plain, adapted:
        table.copy_(table.roll(1, 0) * 1.5)
        model.update_weights({"lm_head.weight": table})
        assert_logits_match(adapted, on_top_of(base, tmp_path / "lora"))
        assert_logits_match(plain, base)
    adapted.set_adapter(None)
    assert_logits_match(adapted, base)


def test_an_adapters_own_table_is_given_as_a_copy(checkpoint, reference, tmp_path):
    adapted = train(tmp_path, reference, modules_to_save=["lm_head"])
    model = archzoo.load(checkpoint, "cpu", adapter=tmp_path)
    _, head = model.get_embed_and_head()
    assert torch.equal(head, adapted.get_output_embeddings().weight)
    head.zero_()
    assert_logits_match(model, adapted)


def test_a_vision_tower_is_passed_over(tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    def build(seed):
        torch.manual_seed(seed)
        text = tiny_models.SIZES | {"head_dim": 8, "initializer_range": 0.1}
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
        return AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)

    base, newer = build(0), build(1)
    base.save_pretrained(tmp_path / "base")
    options = {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["multi_modal_projector"]}
    adapted = train(tmp_path / "lora", base, **options)
    with pytest.warns(ArchzooWarning, match="language model alone"):
        model = archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path / "lora")
    assert_logits_match(model, adapted)
    for name, weight in newer.named_parameters():
        model.update_weights({name: weight})
    assert_logits_match(model, on_top_of(newer, tmp_path / "lora"))
    train(tmp_path / "vision", base, target_modules=["fc1"])
    with pytest.warns(ArchzooWarning, match="leaves the language model as it is"):
        model.set_adapter(tmp_path / "vision")
    model.update_weights(base.state_dict())
    assert_logits_match(model, base)
