"""For every shipped architecture and every key that its reference reads, a copy that ignores the
key and a copy with a wrong default each fail from one plain example.

The keys come from the plugin's fields and the text of the reference, not from the suite's search.
`pytest -rP` prints the score.
"""

import inspect
import json
import re
import sys
import typing
from dataclasses import replace
from importlib import import_module

import pytest
import transformers

import archzoo
from archzoo import testing
from archzoo.layers import RopeKeys, RopeSpec
from archzoo_conformance.oracles import library
from likely_cases import STAGES, Copies, worst
from wrong_plugins import ABSENT, defaulting, ignoring, plain
from zoo import kit

pytestmark = pytest.mark.filterwarnings("ignore::archzoo.ArchzooWarning")

_DEFAULT = "wrong_defaults"
# A copy that misreads either of the last two refuses the checkpoint.
_QWEN4_MOE = ["indexer_kv_heads", "intermediate_size", "split_ngram_parts", "eos_token_id"]
SAME_LOGITS = {
    "axk2": ["layer_types"],
    "bailing_hybrid": ["tie_word_embeddings"],
    "bitnet": ["head_dim"],
    "codegen": ["head_dim"],
    "cohere2_moe": ["rope_scaling"],
    "dbrx": ["tie_word_embeddings"],
    "deepseek_v2": ["norm_topk_prob"],
    "deepseek_v32": ["layer_types"],
    "deepseek_v4": ["num_key_value_heads", "n_shared_experts", "norm_topk_prob", "attention_bias"],
    "doge": ["keep_window_size"],  # a known fault of the reference rules out any that matters
    "dory": ["n_recurrent_layers"],  # it follows from the other counts
    "dots3_note_text": [
        "num_key_value_heads",
        "head_dim",
        "swa_qk_rope_head_dim",
        ("use_dsa", _DEFAULT),
    ],
    "falcon_h1": [("mamba_norm_before_gate", "ignored")],  # it refuses both values, by name
    "falcon_mamba": ["intermediate_size"],  # it follows from expand
    "gemma3_text": ["attn_logit_softcapping"],
    "gemma3n_text": [("layer_types", _DEFAULT), "use_bidirectional_attention"],
    # Gemma 4's reference fails on a `rope_scaling` that is not nested by layer type.
    "gemma4_text": ["rope_scaling", "num_experts", "top_k_experts", "moe_intermediate_size"],
    "gemma4_unified_text": ["rope_scaling"],
    "glm5_next_text": ["qk_rope_head_dim", "rope_theta", "rope_scaling", "rope_parameters"],
    "glm_moe_dsa": ["layer_types"],
    "gpt_neo": ["attention_layers"],  # it follows from attention_types
    "granitemoehybrid": ["mamba_d_head"],
    "grok-1": ["rope_scaling"],
    "hy_v4": ["layer_types"],
    "inkling_text": ["shared_expert_sink", ("mtp_local_layer_ids", _DEFAULT)],  # only layer 0 runs
    "iquestcoder": ["clip_qkv", "use_sliding_window"],
    # Either list of layers is read only beside the other.
    "kimi_linear": ["kda_layers", "full_attn_layers", "tie_word_embeddings"],
    "kolibri1": [
        "intermediate_size",
        ("layer_types", _DEFAULT),
    ],  # the near miss is its true pattern
    "kolibri1_1": [("layer_types", _DEFAULT)],
    # Without a table for a type of layer, such a copy refuses that type by name.
    "laguna": ["rope_parameters.sliding_attention", "moe_apply_router_weight_on_input"],
    "lara_mini": ["intermediate_size"],
    "lfm2_moe": ["num_hidden_layers"],  # the copy refuses any other, by name
    "longcat_flash": ["num_hidden_layers", "mla_scale_q_lora", "mla_scale_kv_lora", "router_bias"],
    "mamba": ["intermediate_size"],  # it follows from expand
    "mamba2": ["expand", "intermediate_size", "time_step_rank"],
    "mellum": ["rope_parameters.sliding_attention", "rope_scaling"],
    "mimo_v2_flash": ["rope_theta", "partial_rotary_factor"],
    "minicpm5_moe": ["use_gated_attention"],
    "minimax_m3_vl_text": ["index_n_heads"],  # it must equal num_key_value_heads
    "mistral4": ["topk_group", "rotated"],
    "mistral_large4_text": ["topk_group", "layer_types"],
    "modernbert-decoder": ["sliding_window"],  # it follows from local_attention
    "molmo2_text": ["mlp_bias", "tie_word_embeddings"],
    "molmo3_text": ["mlp_bias", "tie_word_embeddings"],
    "mpt": ["alibi", "alibi_bias_max", "expansion_ratio", "logit_scale", "no_bias", "norm_type"],
    "muse_spark_text": ["tie_word_embeddings"],
    "nemotron_h": ["attention_bias", "sliding_window", "tie_word_embeddings"],
    "olmoe": ["head_dim"],
    "persimmon": ["head_dim"],
    "phimoe": ["num_experts_per_tok", "short_gain", "long_gain"],
    "qwen3_5_moe_text": ["intermediate_size"],
    "qwen4_exp_text": [
        *_QWEN4_MOE,
        *(
            (f"indexer_{key}", _DEFAULT)
            for key in ("n_heads", "head_dim", "budget", "compress_ratio")
        ),
    ],
    "qwen4_moe_text": _QWEN4_MOE,
    "qwen4_text": ["indexer_kv_heads"],
    "recurrent_gemma": ["rope_scaling"],
    "solar_open": ["intermediate_size"],
    "stablelm": ["head_dim"],
    "step3p5": ["gating"],
    "xlstm": ["weight_mode", "add_out_norm"],
    "zamba2": ["attention_head_dim"],
    "zaya": ["num_experts_per_tok", "sliding_window"],
}
"""Keys that a reference ignores, refuses, requires or derives, so that such a copy is not wrong.
A pair names the one kind of copy for which that holds."""
NO_KEYS = "model_type", "architectures", "rope", "full_rope", "num_nextn_predict_layers"
"""Two are RoPE fields that a family has switched off, and MTP layers move none of its logits."""
KEPT = {"dory": {"initializer_range": 0.8}}
"""Dory divides its stored scales by this. At its default, random weights make the model chaotic."""


def with_a_plain_example(name):
    architecture = plain(archzoo.architectures()[name])
    return replace(architecture, examples=[architecture.examples[0] | KEPT.get(name, {})])


def reference_text(architecture):
    """Its source, and whether it is transformers' own class."""
    if architecture.model_type in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[architecture.model_type]
        parts = config, sys.modules[library.class_of(architecture.model_type).__module__]
        return "".join(map(inspect.getsource, parts)), True
    module, _, name = architecture.reference.partition(":")
    names = vars(import_module(module))
    text = inspect.getsource(names[name])
    used = [value for name, value in names.items() if re.match("_[^_]", name) and name in text]
    return text + "".join(
        inspect.getsource(v) if callable(v) else json.dumps(v) for v in used
    ), False


def read_fields(architecture):
    """Each field that the reference names, with the keys that spell it."""
    text, native = reference_text(architecture)
    for name, paths in testing.spellings(architecture).items():
        field = architecture.config.model_fields[name]
        words = "|".join(path.rpartition(".")[2] for path in paths)
        named = re.search(rf"\b({words})\b" if native else f'"({words})"', text)
        has_default = native or re.search(rf'\.get\(\s*"({words})"', text)
        if field.annotation is RopeSpec:
            yield name, field, [], has_default
        elif named and name not in NO_KEYS:
            yield name, field, paths, has_default


def rope_keys(field):
    """The paths of the base, and those of the scaling."""
    own = next((item for item in field.metadata if isinstance(item, RopeKeys)), RopeKeys())
    table = ".".join(filter(None, ["rope_parameters", own.layer_type]))
    return [own.theta, f"{table}.rope_theta"], [*filter(None, [own.scaling]), table]


def ignored(architecture):
    """Each copy comes after its field's name and the keys that it misreads."""
    for name, field, paths, _ in read_fields(architecture):
        if field.annotation is RopeSpec:
            base, scaling = rope_keys(field)
            yield base[0], base, ignoring(architecture, *base)
            for path in scaling:
                yield path, [path, f"{path}.rope_type"], ignoring(architecture, path)
        elif name != "tie_word_embeddings" or not field.default:  # a stored head unties it
            yield name, paths, ignoring(architecture, *paths)


def wrong_defaults(architecture):
    for name, field, paths, has_default in read_fields(architecture):
        if field.annotation is RopeSpec and has_default:
            base, _ = rope_keys(field)
            yield base[0], base, defaulting(architecture, base, 2 * field.default.theta)
        elif has_default and (value := near_miss(architecture, field)) is not ABSENT:
            yield name, paths, defaulting(architecture, paths, value)


def near_miss(architecture, field):
    """A default that a copy from a sister family might have. A field of one value has none."""
    default, text = field.default, str(field.annotation)

    def layers(raw):
        own = getattr(architecture.config.model_fields.get("num_hidden_layers"), "default", 4)
        return range(raw.get("num_hidden_layers", own))

    if "list" in text or "tuple" in text:
        kinds = re.findall(r"'(\w+)'", text) or ([False, True] if "bool" in text else None)
        return [3] if kinds is None else lambda raw: [kinds[i % 5 < 4] for i in layers(raw)]
    if "Literal" in text or field.is_required() or field.annotation is type(None):
        return ABSENT
    if default is None:
        kind = typing.get_args(field.annotation)[0]
        return True if kind is bool else 4096 if "int" in text else 30.0
    if isinstance(default, str):
        return ("gelu" if default == "relu" else "relu") if default else ABSENT
    return not default if isinstance(default, bool) else default * 2 or 1


@pytest.mark.sample("gptj")
@pytest.mark.parametrize("name", kit.shipped())
def test_a_right_plugin_passes_from_one_plain_example(name):
    found = worst(with_a_plain_example(name))
    assert found.status == "passed", found


@pytest.mark.sample("gptj")
@pytest.mark.parametrize("name", kit.shipped())
def test_every_misread_key_is_caught(name, monkeypatch):
    right = with_a_plain_example(name)
    caught, missed = 0, []
    with library.no_logs(), Copies(right, monkeypatch) as copies:
        for make in ignored, wrong_defaults:
            for key, paths, wrong in make(right):
                may_be_right = {key, (key, make.__name__)} & set(SAME_LOGITS.get(name, ()))
                if copies.fails(
                    wrong, paths, make is ignored, STAGES[: 2 if may_be_right else None]
                ):
                    caught += 1
                elif not may_be_right:
                    missed.append((key, make.__name__))
    print(f"{name}: caught {caught} of {caught + len(missed)}", *missed)
    assert not missed and caught >= 12
