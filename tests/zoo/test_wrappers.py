"""Multimodal checkpoints, loaded for text, against the wrapper's own class in transformers."""

import copy
import json
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.loader.blueprint import Blueprint
from archzoo.registry import wrappers
from zoo import kit, published

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")
script = SimpleNamespace(**runpy.run_path(str(kit.ROOT / "scripts/wrapper_index.py")))
LOADED = sorted(name for family in kit.shipped() for name in wrappers.around(family))
NEEDS_AN_IMAGE = "blip-2", "instructblip", "instructblipvideo"
BESIDE = {
    "apertus1p5": {
        "image_token_offset": 80,
        "audio_token_offset": 88,
        "vision_config": {"codebook_size": 8},
        "audio_config": {"codebook_size": 8},
    },
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "intermediate_size": 16}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 64}},
    "muse_spark": {"audio_config": {"out_hidden_size": 64}},
    "ovis2": {"hidden_size": 64, "vocab_size": 97},
}
"""Sizes that must agree with the language model's."""


def tiny_text(name, family=None):
    """The family's first example. Under M-RoPE it has no other keys, so that defaults count."""
    entry = wrappers.entries()[name]
    family = family or entry.holds
    text = copy.deepcopy(dict(archzoo.architectures()[family].examples[0]))
    if entry.mrope and family == "hy_v4":
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        text |= {"rms_norm_eps": 0.01, "index_n_heads": 24}  # with few heads, keys tie at zero
        family = entry.aliases[0]
    elif entry.mrope:
        text = kit.SIZES | {"head_dim": 16, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
        text |= {"num_experts": 6, "n_routed_experts": 6}
        sections = [2, 1, 1] if family == "glm4_moe" else [4, 2, 2]
        text["rope_scaling"] = {"rope_type": "default", "mrope_section": sections}
        if "qwen3_omni" in name:  # as published; it is about the sections, not about the pairs
            text["rope_scaling"]["interleaved"] = True
        family = entry.aliases[0]
    return {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | text | {"model_type": family}


def build(name, text, **keys):
    """The wrapper, and a config.json that states no default. Other towers take no memory."""
    kind = getattr(transformers, script.classes()[name])
    raw = {"model_type": name, "architectures": [kind.__name__], "text_config": text}
    raw = script.COMPLETED.get(name, {}) | BESIDE.get(name, {}) | raw | keys
    if name in script.SPEAKING:
        raw |= {"thinker_config": {"text_config": raw.pop("text_config")}}
        raw |= {"enable_audio_output": False}
    config = transformers.CONFIG_MAPPING[name].from_dict(copy.deepcopy(raw))
    with torch.device("meta"):
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    empty = script.language_model(model)
    (place,) = (path for path, module in model.named_modules() if module is empty)
    model.set_submodule(place, type(empty)(empty.config).float())
    if (head := getattr(getattr(model, "thinker", model), "lm_head", None)) is not None:
        head.to_empty(device="cpu")
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim == 1 and not weight.is_meta:
            weight.uniform_(0.25, 0.75, generator=generator)
        elif not weight.is_meta:
            weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
    return model.eval(), raw


def tensors_of(model, as_saved):
    held = model.state_dict(keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(held.items())}
    tensors = {name: held[name].detach() for name in first.values()}
    tensors = revert_weight_conversion(model, tensors) if as_saved else tensors
    return {name: torch.zeros([1] * t.ndim) if t.is_meta else t for name, t in tensors.items()}


def text_logits(model):
    if model.config.model_type in NEEDS_AN_IMAGE:
        model = model.language_model
    model = getattr(model, "thinker", model)
    with mock.patch.object(transformers.PreTrainedModel, "device", torch.device("cpu")):
        return model(input_ids=torch.tensor([kit.ids()]), use_cache=False).logits[0]


def assert_loads(folder, config, tensors, expected):
    with kit.load(kit.write(folder, config, tensors), dtype="float32") as model:
        kit.assert_close(model.logits([kit.ids()])[0], expected)


@pytest.mark.sample("llava", "qwen3_vl")
@pytest.mark.parametrize("name", LOADED)
def test_as_saved_and_as_held_in_memory(tmp_path, name):
    model, raw = build(name, tiny_text(name))
    expected = text_logits(model)
    assert_loads(tmp_path, raw, tensors_of(model, as_saved=True), expected)
    saved = json.loads(model.config.to_json_string())
    assert_loads(tmp_path, saved, tensors_of(model, as_saved=False), expected)


@pytest.mark.sample("step3p5")
@pytest.mark.parametrize("family", published.WRAPPED)
def test_a_language_model_that_only_its_wrapper_has(tmp_path, family):
    name, text = published.WRAPPED[family]
    model, raw = build(name, text | {"model_type": family, "pad_token_id": 0})
    expected = text_logits(model)
    kit.assert_gives(kit.write(tmp_path, raw, tensors_of(model, as_saved=True)), expected)
    saved = json.loads(model.config.to_json_string())
    assert_loads(tmp_path, saved, tensors_of(model, as_saved=False), expected)


@pytest.mark.slow
def test_every_wrapper_of_a_shipped_family_is_loaded_or_refused_by_name():
    families = {name for a in kit.shipped().values() for name in (a.model_type, *a.model_types)}
    unknown = [name for name in script.classes() if name not in {*families, *wrappers.entries()}]
    held = {name: transformers.CONFIG_MAPPING[name] for name in unknown if "assistant" not in name}
    texts = {n: c().text_config for n, c in held.items() if "text_config" in c.sub_configs}
    assert [name for name, text in texts.items() if text.model_type in families] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("llava", "qwen2"),
        ("llava", "gemma"),
        ("llava_next", "granite"),
        ("aya_vision", "cohere"),
        ("internvl", "qwen3_moe"),
    ],
)
def test_around_another_family(tmp_path, name, family):
    model, raw = build(name, tiny_text(name, family))
    assert_loads(tmp_path, raw, tensors_of(model, as_saved=True), text_logits(model))


@pytest.mark.slow
def test_qwen2_vl_with_its_published_flat_config(tmp_path):
    model, raw = build("qwen2_vl", text := tiny_text("qwen2_vl"), tie_word_embeddings=True)
    del raw["text_config"]
    flat = text | raw | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
    assert_loads(tmp_path, flat, tensors_of(model, as_saved=True), text_logits(model))


@pytest.mark.slow
def test_qwen3_vl_with_its_published_transposed_experts(tmp_path):
    model, raw = build("qwen3_vl_moe", tiny_text("qwen3_vl_moe"))
    tensors = {k: t.mT if ".experts." in k else t for k, t in tensors_of(model, False).items()}
    assert_loads(tmp_path, raw, tensors, text_logits(model))

    name = next(name for name in tensors if name.endswith("experts.gate_up_proj"))
    codes = tensors[name].to(torch.float8_e4m3fn)
    tensors |= {name: codes, f"{name}_scale_inv": torch.ones(len(codes), 1, 1)}
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    with kit.load(kit.write(tmp_path, raw | fp8, tensors), dtype="float32") as loaded:
        assert torch.equal(loaded.get_weight(name), codes.float())


@pytest.mark.slow
def test_gemma_3n_without_its_vision_tower_which_needs_timm(tmp_path):
    from_config = transformers.AutoModel.from_config

    def unless_vision(config):
        is_vision = config.model_type == "gemma3n_vision"
        return torch.nn.Linear(1, 1) if is_vision else from_config(config)

    towers = {
        f"{kind}_config": {"hidden_size": 16, "vocab_offset": offset, "vocab_size": 8}
        for kind, offset in (("vision", 97), ("audio", 105))
    }
    with mock.patch.object(transformers.AutoModel, "from_config", unless_vision):
        text = archzoo.architectures()["gemma3n_text"].examples[0] | {"model_type": "gemma3n_text"}
        model, raw = build("gemma3n", text, **towers)
    for embedder in model.model.embed_vision, model.model.embed_audio:
        embedder.to_empty(device="cpu")  # their results are computed, and then not chosen
    assert_loads(tmp_path, raw, tensors_of(model, as_saved=True), text_logits(model))


def read(folder, name, text, **keys):
    return Blueprint.read(
        Source(kit.write(folder, {"model_type": name, "text_config": text} | keys)), None
    )


def own_code(family, name):
    code = {"AutoModelForCausalLM": f"modeling.{name}"}
    return {"model_type": family, "architectures": [name], "auto_map": code}


def test_a_language_model_with_code_of_its_own_loads_if_a_plugin_has_its_class(tmp_path):
    text = tiny_text("kimi_k25") | own_code("kimi_k2", "DeepseekV3ForCausalLM")
    assert read(tmp_path, "kimi_k25", text).architecture.model_type == "deepseek_v3"


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("paligemma", {"model_type": "gemma"}, {}, "bidirectional"),
        ("llava", {"model_type": "granite", "logits_scaling": 2}, {}, "granite scales.*llava"),
        ("llava", {"model_type": "gemma2"}, {}, "gemma2 scales, caps"),
        ("llava", {}, {"architectures": ["OtterForCausalLM"]}, "no architecture matches"),
        ("llava", None, {}, "no architecture matches"),
        ("llava", own_code("llama", "OtterForCausalLM"), {}, "Otter.*code of its own"),
        ("blip-2", {"model_type": "t5"}, {}, "no architecture matches"),
        ("otter", {"model_type": "llama"}, {}, "llama, is installed.*not known"),
    ],
)
def test_a_wrapper_that_may_change_the_text_path_is_refused(tmp_path, name, text, keys, message):
    with pytest.raises(archzoo.Unsupported, match=message):
        read(tmp_path, name, text, **keys)


def test_a_stray_tensor_of_the_language_model_is_still_an_error(tmp_path):
    model, raw = build("llava", tiny_text("llava"))
    stray = {"language_model.model.layers.0.gate": torch.ones(1)}
    with pytest.raises(archzoo.BadCheckpoint, match=r"nothing uses: .*layers\.0\.gate"):
        kit.load(kit.write(tmp_path, raw, tensors_of(model, as_saved=True) | stray))


@pytest.mark.slow
def test_the_index_is_current():
    assert script.INDEX.read_text() == script.index(), "run `python scripts/wrapper_index.py`"
