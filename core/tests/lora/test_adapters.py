"""LoRA adapters that PEFT wrote, against PEFT's own forward pass."""

import copy
import dataclasses

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import archzoo
import quantised_models
import tiny_models
from archzoo import ArchzooError, ArchzooWarning
from archzoo.lora import config as lora_config
from archzoo.testing import module_of
from peft_adapters import train
from tiny_models import VOCAB, assert_greedy, assert_logits_match, edit_json, logits_of, tokens

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = tokens(20)
TABLES = ["embed_tokens", "lm_head"]


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file(tensors, path)


@pytest.fixture
def model(checkpoint):
    with archzoo.load(checkpoint, "cpu", cache_tokens=512) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["v_proj", "up_proj"], "use_rslora": True, "layers_to_transform": [1]},
        {
            "rank_pattern": {"k_proj": 2, r"1\.mlp\..*": 19, "proj": 7},
            "alpha_pattern": {r"^model.layers.0.self_attn.q_proj": 1, "q_proj": 16},
        },
        {"target_modules": [*TABLES, "o_proj"]},
        {"target_modules": TABLES, "embeddings": True, "vocab": VOCAB + 5},
        {"modules_to_save": [*TABLES, "norm"], "vocab": VOCAB + 5},
        {"target_modules": ["q_proj"], "modules_to_save": ["k_proj"]},
        {"target_modules": [*TABLES, "k_proj", "down_proj"], "use_dora": True},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "orthogonal"},
        {"velora_config": peft.VeloraConfig(num_groups=4)},
        {"monteclora_config": peft.MontecloraConfig()},
        {"trainable_token_indices": [VOCAB + 4, IDS[0]], "embeddings": True, "vocab": VOCAB + 5},
    ],
    ids=[
        *("all", "rsLoRA", "patterns", "tables", "resized", "saved modules", "a saved part"),
        *("DoRA", "MiCA", "NoRA", "orthogonal", "VeLoRA", "MonteCLoRA", "trained tokens"),
    ],
)
def test_an_adapter_gives_pefts_logits_and_comes_off_whole(model, reference, tmp_path, options):
    adapted, before = train(tmp_path, reference, **options), model.logits([IDS])[0]
    model.generate([IDS], 2, logprobs=True)  # fills the prefix cache
    model.set_adapter(tmp_path)
    ids = [*IDS, options.get("vocab", VOCAB) - 1]
    assert_logits_match(model, adapted, ids)
    assert_greedy(model.generate([ids], 4, logprobs=True)[0], adapted)
    model.set_adapter(None)
    assert torch.equal(model.logits([IDS])[0], before)
    with pytest.raises(ArchzooError, match=str(VOCAB)):
        model.logits([[VOCAB]])


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "all"}),
        ({"model_type": "gpt_neox"}, {"bias": "lora_only"}),
        ({"model_type": "gemma2", "head_dim": 8}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        (
            {"tie_word_embeddings": True},
            {"modules_to_save": TABLES[:1], "ensure_weight_tying": True},
        ),
        (
            {"tie_word_embeddings": True},
            {"target_modules": TABLES[:1], "ensure_weight_tying": True},
        ),
        ({"tie_word_embeddings": True}, {"vocab": VOCAB - 8, "embeddings": True}),
    ],
    ids=str,
)
def test_other_layouts_and_tied_tables(tmp_path, config, options):
    base = tiny_models.save(tmp_path / "base", **config)
    adapted = train(tmp_path / "lora", base, **options)
    with archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path / "lora") as model:
        assert_logits_match(model, adapted, [t % 300 for t in IDS])
        model.set_adapter(None)
        assert_logits_match(model, base)
        assert module_of(model).head.tied == base.config.tie_word_embeddings


def test_on_a_quantised_base(tmp_path):
    base, config = tmp_path / "base", {"quant_method": "awq", "group_size": 32}
    quantised_models.save(base)
    reference = quantised_models.requantise(base, config, lambda _, w: quantised_models.awq(w))
    adapted = train(tmp_path / "lora", reference, modules_to_save=["k_proj"])
    with archzoo.load(base, "cpu", adapter=tmp_path / "lora") as model:
        assert_logits_match(model, adapted)
        model.set_adapter(None)
        assert_logits_match(model, reference)


@pytest.mark.parametrize("use_dora", [False, True])
def test_experts_adapted_one_by_one(tmp_path, use_dora):
    reference = tiny_models.save(tmp_path / "base", model_type="mixtral")
    merged, tensors = copy.deepcopy(reference), {}
    for part, rows in ("w1", slice(48)), ("w3", slice(48, 96)):
        a, b = torch.randn(2, 32) / 4, torch.randn(48, 2) / 4
        for expert in range(1, 8):
            name = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.{part}"
            tensors |= {f"{name}.lora_A.weight": a * expert, f"{name}.lora_B.weight": b.clone()}
            weight = merged.model.layers[1].mlp.experts.gate_up_proj[expert, rows]
            weight += 0.5 * expert * b @ a
            if use_dora:
                magnitude = tensors[f"{name}.lora_magnitude_vector"] = torch.rand(48) + 0.5
                weight *= (magnitude / weight.norm(dim=1))[:, None]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", r=2, lora_alpha=1, use_dora=use_dora)
    with archzoo.load(tmp_path / "base", "cpu") as model:
        with pytest.warns(ArchzooWarning, match="copy of the experts.* MB"):
            model.set_adapter(tmp_path)
        assert_logits_match(model, merged)
        model.set_adapter(None)
        assert_logits_match(model, reference)


@pytest.mark.filterwarnings("ignore:the adapter is merged")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["w1", "w3", "gate"]},
        {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj", "gate.weight"]},
    ],
    ids=str,
)
def test_stacked_experts(tmp_path, options):
    base = tiny_models.save(tmp_path / "base", model_type="mixtral", intermediate_size=16)
    adapted = train(tmp_path, base, **options)
    with archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path) as model:
        assert_logits_match(model, adapted)
        model.set_adapter(None)
        assert_logits_match(model, base)


@pytest.mark.filterwarnings("ignore:the adapter is merged")
def test_transposed_and_interleaved_experts(tmp_path):
    sizes = {"intermediate_size": 32, "num_local_experts": 5, "head_dim": 8}
    base = tiny_models.save(tmp_path / "base", model_type="gpt_oss", **sizes)
    targets = [f"1.mlp.experts.{name}_proj" for name in ("gate_up", "down")]
    adapted = train(tmp_path, base, target_parameters=targets)
    with archzoo.load(tmp_path / "base", "cpu", adapter=tmp_path) as model:
        assert_logits_match(model, adapted)


@pytest.mark.filterwarnings("ignore:the adapter is merged")
@pytest.mark.parametrize("targets", [["down_proj"], ["down_proj", "gate_up_proj"]], ids=len)
@pytest.mark.parametrize(
    ("model_type", "swapped_in"), [("mixtral", [None, "0.18.1", "0.19.0"]), ("gpt_oss", ["0.19.0"])]
)
def test_expert_adapters_of_earlier_peft_releases(tmp_path, model_type, swapped_in, targets):
    """Some releases swap the roles of lora_A and lora_B. down_proj is square here, and hides it."""
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "head_dim": 8}
    base = tiny_models.save(tmp_path / "base", model_type=model_type, **sizes)
    adapted = train(tmp_path, base, target_modules=[], target_parameters=targets)
    saved, swapped = load_file(tmp_path / "adapter_model.safetensors"), {}
    saved = {name: tensor.clone() for name, tensor in saved.items()}
    for a in [name for name in saved if "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        swapped[a] = saved[b].unflatten(1, (4, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
        swapped[b] = saved[a].unflatten(0, (4, 4)).permute(2, 1, 0).flatten(1).contiguous()
    with archzoo.load(tmp_path / "base", "cpu") as model:
        for version in None, "0.18.1", "0.19.0", "0.19.1", "0.20.0", "0.21.1.dev0":
            edit_json(tmp_path / "adapter_config.json", peft_version=version)
            edit_tensors(tmp_path, lambda _, v=version: swapped if v in swapped_in else saved)
            model.set_adapter(tmp_path)
            assert_logits_match(model, adapted)
        if len(targets) == 1:
            edit_json(tmp_path / "adapter_config.json", peft_version="0.19.1.dev0")
            with pytest.raises(ArchzooError, match="layout of target_parameters"):
                model.set_adapter(tmp_path)


def test_added_rows_that_come_alone(model, reference, tmp_path):
    adapted = train(tmp_path, reference, vocab=VOCAB + 2)
    rows = {
        "input_embeddings": adapted.get_input_embeddings().weight[VOCAB:].clone(),
        "output_embeddings": adapted.get_output_embeddings().weight[VOCAB:].clone(),
    }
    edit_tensors(tmp_path, lambda tensors: tensors | rows)
    model.set_adapter(tmp_path)
    assert_logits_match(model, adapted, [*IDS, VOCAB + 1])
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "output" not in k})
    with pytest.raises(ArchzooError, match="would not agree"):
        model.set_adapter(tmp_path)


def test_an_adapter_alone_finds_its_base_and_brings_its_tokenizer(checkpoint, reference, tmp_path):
    adapted, tokenizer = train(tmp_path, reference), tiny_models.byte_level()
    tokenizer.add_tokens(["<tool>"])
    tiny_models.save_tokenizer(tmp_path, tokenizer)
    for base, message in (None, "does not name its base"), ("/gone/base", "was not found"):
        edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(ArchzooError, match=f"{message}.*adapter="):
            archzoo.load(tmp_path, "cpu")
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(checkpoint))
    with archzoo.load(tmp_path, "cpu") as model:
        assert_logits_match(model, adapted)
        assert len(model.generate("<tool>", 1)[0].prompt_token_ids) == 2
        model.set_adapter(None)
        assert len(model.generate("<tool>", 1)[0].prompt_token_ids) == 7


def test_an_adapter_in_its_models_folder(folder, reference):
    adapted = train(folder, reference)
    assert_logits_match(archzoo.load(folder, "cpu"), adapted)
    assert_logits_match(archzoo.load(folder / "model.safetensors", "cpu"), reference)
    (folder / "model.safetensors").rename(folder / "policy.safetensors")
    edit_json(folder / "config.json", transformers_weights="policy.safetensors")
    assert_logits_match(archzoo.load(folder, "cpu"), adapted)
    (folder / "adapter_model.safetensors").unlink()
    assert_logits_match(archzoo.load(folder, "cpu"), reference)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_beside_its_merged_model_is_not_applied_twice(reference, tmp_path, use_dora):
    merged = train(tmp_path, reference, use_dora=use_dora).merge_and_unload()
    merged.save_pretrained(tmp_path)
    with pytest.warns(ArchzooWarning, match="has its adapter merged"):
        assert_logits_match(archzoo.load(tmp_path, "cpu"), merged)


def test_a_folder_that_may_or_may_not_be_merged(folder, reference):
    adapted = train(folder, reference)
    edit_tensors(folder, lambda t: {k: v / 1e2 if "lora_B" in k else v for k, v in t.items()})
    for name, weight in adapted.named_parameters():
        weight /= 1e2 if "lora_B" in name else 1
    assert_logits_match(archzoo.load(folder, "cpu"), adapted)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="another/base")
    tiny_models.refused(folder, "whether the adapter is merged", "adapter=")
    assert_logits_match(archzoo.load(folder, "cpu", adapter=folder), adapted)


def test_every_option_of_peft_is_honoured_refused_or_known_to_change_nothing():
    only_choose_or_train = {
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
        *("fan_in_fan_out", "lora_dropout", "inference_mode", "task_type", "auto_mapping"),
        *("megatron_core", "qalora_group_size"),  # of variants that are refused
    }
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    refused = {option for option in options if lora_config._unsupported({option: "other"})}
    known = {*lora_config.AdapterConfig.model_fields, *lora_config._KNOWN_VARIANTS}
    assert options - refused - known == only_choose_or_train


def test_swapping_back_and_forth_never_drifts(checkpoint, reference, tmp_path):
    train(tmp_path / "a", reference)
    train(tmp_path / "b", reference, modules_to_save=TABLES)
    seen = {}
    with archzoo.load(checkpoint, "cpu", "bfloat16") as model:
        for source in [None, tmp_path / "a", tmp_path / "b", tmp_path / "a"] * 3:
            model.set_adapter(source)
            logits = model.logits([IDS])[0]
            assert torch.equal(logits, seen.setdefault(source, logits))
    assert len({logits.sum().item() for logits in seen.values()}) == 3


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"use_qalora": True}, dict, "use_qalora"),
        ({"use_mora": True}, dict, "use_mora"),
        ({"kasa_config": {"beta": 1}}, dict, "kasa_config"),
        ({"lora_bias": True}, dict, "lora_bias"),
        ({"peft_type": "IA3"}, dict, "IA3"),
        ({"init_lora_weights": "pissa"}, dict, "pissa"),
        ({"r": 8}, dict, "rank 8"),
        ({"rank_pattern": {"(": 2}}, dict, "pattern"),
        ({}, renamed("layers.1", "layers.2"), "has no model.layers.2"),
        ({}, renamed("up_proj.lora_B", "up_proj.lora_C"), "partner"),
        ({}, lambda t: {k: v[:, :9].clone() if "A" in k else v for k, v in t.items()}, r"\[4, 9\]"),
        ({}, lambda t: {k: v * torch.nan if "down" in k else v for k, v in t.items()}, "finite"),
        ({}, lambda t: {}, "no weights"),
    ],
)
def test_a_bad_adapter_is_refused_and_the_last_stays(
    model, reference, tmp_path, config, change, message
):
    adapted = train(tmp_path / "good", reference, modules_to_save=["lm_head"])
    model.set_adapter(tmp_path / "good")
    train(tmp_path, reference, modules_to_save=TABLES, vocab=VOCAB + 1)
    edit_json(tmp_path / "adapter_config.json", **config)
    edit_tensors(tmp_path, change)
    with pytest.raises(ArchzooError, match=message):
        model.set_adapter(tmp_path)
    assert_logits_match(model, adapted)
    model.set_adapter(None)
    torch.testing.assert_close(model.logits([IDS])[0], logits_of(reference, IDS), atol=1e-4, rtol=0)


def test_a_model_is_no_adapter(model, checkpoint):
    with pytest.raises(ArchzooError, match="not an adapter"):
        model.set_adapter(checkpoint)
