"""Models with recurrent state, from checkpoints as transformers and PEFT write them."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.engine.kv_cache.state_slots import StateSlots
from archzoo.explain.report import explain
from archzoo_conformance import checkpoint
from engine_watch import PAGE, steps_of
from zoo import kit

DELTA = kit.SIZES | {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
TEXT = {
    "qwen3_next": DELTA | EXPERTS,
    "qwen3_5_text": DELTA,
    "lfm2": kit.SIZES | {"full_attn_idxs": [1], "block_multiple_of": 32},
}


def with_slow_decay(model):
    """So that the recurrent state reaches far back."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.sub_(4)
    return model


@pytest.mark.parametrize(
    ("model_type", "more", "tied"), [("qwen3_5", {}, True), ("qwen3_5_moe", EXPERTS, False)]
)
def test_the_language_model_of_a_multimodal_checkpoint(tmp_path, model_type, more, tied):
    text = DELTA | more | {"rope_parameters": dict(MROPE), "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with_slow_decay(kit.randomized(whole)).save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.ones(64, 128)}
    assert any(name.startswith("model.visual.") for name in tensors)
    kit.write(tmp_path, whole.config.to_dict(), tensors)
    kit.assert_gives(tmp_path, kit.forward(whole, kit.ids()))
    name = "model.language_model.norm.weight"
    assert torch.equal(kit.load(tmp_path).get_weight(name), tensors[name])
    options = checkpoint.Options(model=str(tmp_path), device="cpu", tokens=40)
    subject, _ = checkpoint.check(options, lambda *_: None)
    assert subject.status == "passed", subject


def test_explain_reads_the_language_models_section(tmp_path):
    text = DELTA | {"dtype": "bfloat16", "inner": 1}
    names = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    kit.write(tmp_path, names | {"text_config": text, "outer": 1})
    found = explain(Source(tmp_path), None, "auto", None)
    assert (found.memory.dtype, found.ignored_keys) == ("bfloat16", ["outer", "text_config.inner"])


@pytest.fixture
def lfm2(tmp_path):
    reference = kit.build("lfm2", **TEXT["lfm2"])
    reference.save_pretrained(tmp_path)
    return partial(kit.load, tmp_path, max_length=256), reference


def test_requests_that_start_together_wait_for_the_state_of_their_shared_prefix(lfm2):
    load, reference = lfm2
    contexts = [kit.ids(4 * PAGE, seed) for seed in range(3)]
    prompts = [[*context, i, i] for context in contexts for i in range(4)]
    with load(cache_tokens=4096) as model, steps_of(model) as rows:
        for ids, scores in zip(prompts, model.score(prompts, 4 * PAGE + 1), strict=True):
            expected = kit.forward(reference, ids)[-2].log_softmax(-1)[ids[-1:]]
            kit.assert_close(scores.logprobs, expected)
    assert rows == [3 * 4 * PAGE, 12]


def test_long_answers_do_not_evict_the_state_of_a_prompt(lfm2):
    with lfm2[0](cache_tokens=4096) as model:
        scheduler = model._engine.scheduler
        scheduler.states = StateSlots(8, scheduler.hasher)
        model.generate([kit.ids(2 * PAGE + 1)], 1)
        [long] = model.generate([[1]], 10 * PAGE, ignore_eos=True)
        with steps_of(model) as rows:
            model.generate([kit.ids(2 * PAGE + 1), [1, *long.token_ids]], 1)
    assert rows == [1 + 1]


@pytest.mark.parametrize("model_type", TEXT)
def test_update_weights_drops_the_saved_states(tmp_path, model_type):
    reference = with_slow_decay(kit.build(model_type, **TEXT[model_type]))
    reference.save_pretrained(tmp_path)
    with kit.load(tmp_path, random_weights=True) as model:
        model.generate([kit.ids()], 2)
        model.update_weights(reference.state_dict())
        [found] = kit.decoded(model, (kit.ids(), 35))
        kit.assert_close(found, kit.forward(reference, kit.ids())[34:-1])
        for name, stored in load_file(tmp_path / "model.safetensors").items():
            assert torch.equal(model.get_weight(name), stored), name


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("qwen3_next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("qwen3_5_text", ["in_proj_qkv", "in_proj_z", "in_proj_a"]),
        ("lfm2", ["in_proj", "out_proj"]),
    ],
)
def test_lora_on_the_fused_projections(tmp_path, model_type, targets):
    peft = pytest.importorskip("peft")
    reference = with_slow_decay(kit.build(model_type, **TEXT[model_type]))
    reference.save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=4, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(reference, lora).requires_grad_(False)
    adapted.save_pretrained(tmp_path / "adapter")
    with kit.load(tmp_path / "model", adapter=tmp_path / "adapter") as model:
        kit.assert_close(model.logits([kit.ids()])[0], kit.forward(adapted, kit.ids()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"linear_num_key_heads": 4}, "cannot share"),
        ({"linear_conv_kernel_dim": 99}, "2 to 16 tokens"),
    ],
)
def test_unsupported_config_values_are_refused(tmp_path, change, words):
    kit.write(tmp_path, DELTA | {"model_type": "qwen3_5_text"} | change)
    with pytest.raises(archzoo.ArchzooError, match=words):
        kit.load(tmp_path, random_weights=True)
