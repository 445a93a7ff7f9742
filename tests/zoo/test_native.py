"""Families that transformers has: as it saves them, and with their published config.json."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import archzoo
from archzoo.checkpoint.source import Source
from archzoo.loader.blueprint import Blueprint
from zoo import kit, published
from zoo.kit import MINISTRAL3, SIZES
from zoo.routed import (
    DEEPSEEK,
    DEEPSEEK_V4,
    DEEPSEEK_V32,
    GLM,
    GLM_DSA,
    GLM_LITE,
    HY3,
    HY4,
    KIMI_LINEAR,
    LING3,
    MINIMAX,
    MINIMAX_M3,
)

PLAIN = SIZES | {"rope_theta": 100.0, "max_position_embeddings": 64, "torch_dtype": "bfloat16"}
SHORT = {"n_embd": 64, "n_head": 4, "n_layer": 3, "n_positions": 64, "vocab_size": 97}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
SHARED = EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
DELTA = PLAIN | {
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 12,
    "partial_rotary_factor": 0.25,
}
QWEN4 = DELTA | {
    "hc_count": 4,
    "hc_lowrank": 8,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 16,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "output_gate_type": "sigmoid",
}
QWEN4_MOE = (QWEN4 | SHARED) | {
    "eos_token_id": 96,
    "heads_per_ngram": 4,
    "make_ngram_vocab_size_divisible_by": 16,
    "ngram_size": 3,
    "ngram_vocab_size_base": 100,
    "ple_conv_kernel_size": 4,
    "ple_embed_dim": 64,
    "ple_layer_ids": [1],
    "split_ngram_parts": 4,
}
MULTIPLIERS = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 12.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
}
LLAMA3 = {
    "factor": 8.0,
    "high_freq_factor": 4.0,
    "low_freq_factor": 1.0,
    "original_max_position_embeddings": 32,
    "rope_type": "llama3",
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16, "type": "yarn"}
GEMMA = PLAIN | {"head_dim": 24, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.05}
GEMMA4 = PLAIN | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "sliding_window": 7,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000.0,
            "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 30.0, "rope_type": "default"},
    },
}

INKLINGS = SIZES | {
    "d_rel": 4,
    "head_dim": 16,
    "intermediate_size": 32,
    "log_scaling_alpha": 0.1,
    "log_scaling_n_floor": 12,
    "model_max_length": 128,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "rel_extent": 11,
    "route_scale": 2.5,
    "sconv_kernel_size": 4,
    "sliding_window_size": 7,
    "swa_head_dim": 8,
    "swa_num_attention_heads": 8,
    "swa_num_key_value_heads": 4,
    "unpadded_vocab_size": 97,
    "use_gate_bias": True,
    "vocab_size": 104,
}
INKLING = INKLINGS | {
    "dense_intermediate_size": 96,
    "dense_mlp_idx": 1,
    "final_logit_softcapping": None,
    "gate_activation": "sigmoid",
    "local_layer_ids": [0],
    "logits_mup_width_multiplier": 1.5,
    "n_shared_experts": 2,
    "shared_expert_sink": True,
    "use_sconv": True,
}
INKLING2 = INKLINGS | {
    "attn_res_normalize_values": True,
    "local_layer_ids": [0, 1, 2, 3, 4],
    "n_layers_per_attn_res_block": 2,
    "n_shared_experts": 0,
    "num_hidden_layers": 6,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.0,
    "use_value_norm_no_gamma": True,
}
INKLING2_LOOP = INKLING2 | {
    "num_hidden_layers": 6,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 2, "gate_rank": 8},
}

# Each model's keys as they were published, with small values: (class name, keys).
PUBLISHED = {
    "llama": ("LlamaForCausalLM", PLAIN | {"pretraining_tp": 1, "rope_scaling": LLAMA3}),
    "mistral": ("MistralForCausalLM", PLAIN | {"sliding_window": 7}),
    "ministral3": ("Ministral3ForCausalLM", MINISTRAL3),
    "phi3": (
        "Phi3ForCausalLM",
        PLAIN
        | {
            "attention_bias": False,
            "original_max_position_embeddings": 16,
            "partial_rotary_factor": 0.75,
            "sliding_window": 21,
            "rope_scaling": {
                "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "type": "su",
            },
        },
    ),
    "internlm3": (
        "InternLM3ForCausalLM",
        PLAIN
        | {
            "bias": True,
            "qkv_bias": True,
            "head_dim": 24,
            "max_position_embeddings": 16,
            "rope_scaling": {"factor": 6.0, "rope_type": "dynamic"},
        },
    ),
    "iquestcoder": (
        "IQuestCoderForCausalLM",
        PLAIN
        | {"head_dim": 24, "clip_qkv": None, "use_sliding_window": False, "max_window_layers": 0},
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        PLAIN | {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 1], "sliding_window": None},
    ),
    "granite": ("GraniteForCausalLM", PLAIN | MULTIPLIERS),
    "olmo2": ("Olmo2ForCausalLM", PLAIN | {"rope_scaling": None}),
    "olmo3": (
        "Olmo3ForCausalLM",
        PLAIN
        | {
            "num_hidden_layers": 4,
            "sliding_window": 7,
            "rope_theta": 500000,
            "rope_scaling": {
                "attention_factor": 1.2079441541679836,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "factor": 8.0,
                "original_max_position_embeddings": 8,
                "rope_type": "yarn",
            },
        },
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        PLAIN | {"max_window_layers": 1, "sliding_window": 7, "use_sliding_window": True},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        PLAIN | {"head_dim": 24, "sliding_window": None, "rope_scaling": YARN},
    ),
    "exaone": (
        "ExaoneForCausalLM",
        {name: value for name, value in PLAIN.items() if name != "num_hidden_layers"}
        | {
            "activation_function": "gelu",
            "layer_norm_epsilon": 1e-4,
            "num_layers": 3,
            "rope_scaling": LLAMA3,
        },
    ),
    "exaone4": (
        "Exaone4ForCausalLM",
        PLAIN
        | {
            "num_hidden_layers": 4,
            "head_dim": 24,
            "layer_types": [*["sliding_attention"] * 3, "full_attention"],
            "rope_scaling": LLAMA3,
            "sliding_window": 7,
            "sliding_window_pattern": "LLLG",
        },
    ),
    "gptj": ("GPTJForCausalLM", SHORT | {"n_inner": None, "rotary": True, "rotary_dim": 4}),
    "gpt_neox": (
        "GPTNeoXForCausalLM",
        {name: value for name, value in SIZES.items() if name != "num_key_value_heads"}
        | {"rotary_emb_base": 100, "rotary_pct": 0.5, "use_parallel_residual": True},
    ),
    "olmoe": ("OlmoeForCausalLM", PLAIN | EXPERTS | {"clip_qkv": 1.0, "norm_topk_prob": False}),
    "mixtral": ("MixtralForCausalLM", PLAIN | LOCAL_EXPERTS | {"sliding_window": None}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        PLAIN
        | EXPERTS
        | {
            "num_hidden_layers": 4,
            "decoder_sparse_step": 2,
            "max_window_layers": 2,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 40,
            "sliding_window": 7,
            "use_sliding_window": True,
        },
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        PLAIN
        | EXPERTS
        | {
            "head_dim": 24,
            "mlp_only_layers": [0],
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
    ),
    "granitemoe": ("GraniteMoeForCausalLM", PLAIN | LOCAL_EXPERTS | MULTIPLIERS),
    "dbrx": (
        "DbrxForCausalLM",
        {
            "attn_config": {"clip_qkv": 1.5, "kv_n_heads": 2, "rope_theta": 10000},
            "d_model": 64,
            "ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": 5, "moe_top_k": 3},
            "max_seq_len": 64,
            "n_heads": 4,
            "n_layers": 2,
            "vocab_size": 97,
        },
    ),
    "gemma": ("GemmaForCausalLM", GEMMA | {"hidden_act": "gelu", "num_key_value_heads": 1}),
    "gemma2": (
        "Gemma2ForCausalLM",
        GEMMA
        | {
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 12,
            "sliding_window": 7,
            "sliding_window_size": 7,
        },
    ),
    "gemma3_text": (
        "Gemma3ForCausalLM",
        GEMMA
        | {
            "num_hidden_layers": 4,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "query_pre_attn_scalar": 12,
            "rope_local_base_freq": 30,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 7,
            "sliding_window_pattern": 3,
        },
    ),
    "gemma4_text": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 8,
            "num_global_key_value_heads": None,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": 97,
        },
    ),
    "gemma4_unified_text": (
        "Gemma4UnifiedForCausalLM",
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt2": ("GPT2LMHeadModel", SHORT | {"n_ctx": 64, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", SHORT | {"multi_query": True, "n_inner": 96}),
    "cohere": ("CohereForCausalLM", PLAIN | {"logit_scale": 0.8333, "use_qk_norm": True}),
    "cohere2": (
        "Cohere2ForCausalLM",
        PLAIN
        | {
            "num_hidden_layers": 4,
            "head_dim": 16,
            "layer_switch": 3,
            "logit_scale": 0.25,
            "order_of_interleaved_layers": "local_attn_first",
            "position_embedding_type": "rope_gptj",
            "rotary_pct": 1.0,
            "sliding_window": 7,
            "sliding_window_pattern": 3,
        },
    ),
    "glm": ("GlmForCausalLM", PLAIN | {"head_dim": 24}),
    "glm4": (
        "Glm4ForCausalLM",
        PLAIN | {"attention_bias": False, "head_dim": 24, "partial_rotary_factor": 0.5},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", PLAIN | GLM | {"attention_bias": True}),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", GLM_LITE),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek_v32": ("DeepseekV32ForCausalLM", DEEPSEEK_V32),
    "deepseek_v4": ("DeepseekV4ForCausalLM", DEEPSEEK_V4),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", GLM_DSA),
    "minimax_m3_vl_text": ("MiniMaxM3VLForCausalLM", MINIMAX_M3),
    "hy_v3": ("HYV3ForCausalLM", HY3),
    "hy_v4": ("HYV4ForCausalLM", HY4),
    "minimax_m2": ("MiniMaxM2ForCausalLM", MINIMAX),
    "mimo_v2_flash": (
        "MiMoV2FlashForCausalLM",
        SIZES
        | {
            "add_full_attention_sink_bias": False,
            "add_swa_attention_sink_bias": True,
            "attention_value_scale": 0.707,
            "head_dim": 24,
            "hybrid_layer_pattern": [0, 1],
            "layernorm_epsilon": 1e-5,
            "moe_intermediate_size": 32,
            "moe_layer_freq": [0, 1],
            "n_routed_experts": 5,
            "n_shared_experts": None,
            "num_experts_per_tok": 3,
            "partial_rotary_factor": 0.334,
            "rope_theta": 5000000,
            "routed_scaling_factor": None,
            "scoring_func": "sigmoid",
            "sliding_window": 7,
            "sliding_window_size": 7,
            "swa_rope_theta": 10000,
            "v_head_dim": 16,
        },
    ),
    "inkling_text": ("InklingForCausalLM", INKLING),
    "inkling2_text": ("Inkling2ForCausalLM", INKLING2),
    "inkling2_loop_text": ("Inkling2LoopForCausalLM", INKLING2_LOOP),
    "qwen4_text": ("Qwen4ForCausalLM", QWEN4),
    "qwen4_moe_text": ("Qwen4MoeForCausalLM", QWEN4_MOE),
    "qwen4_exp_text": ("Qwen4ExpForCausalLM", QWEN4_MOE),
    "gpt_oss": (
        "GptOssForCausalLM",
        PLAIN
        | LOCAL_EXPERTS
        | {
            "experts_per_token": 3,
            "head_dim": 24,
            "initial_context_length": 16,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": {
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "factor": 4.0,
                "original_max_position_embeddings": 16,
                "rope_type": "yarn",
                "truncate": False,
            },
            "sliding_window": 7,
            "swiglu_limit": 7.0,
        },
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        DELTA | SHARED | {"decoder_sparse_step": 1, "mlp_only_layers": [], "rope_scaling": None},
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", DELTA | {"attn_output_gate": True}),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", DELTA | SHARED | {"attn_output_gate": True}),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {key: value for key, value in PLAIN.items() if key != "num_hidden_layers"}
        | {
            "chunk_size": 16,
            "conv_kernel": 4,
            "expand": 2,
            "head_dim": 24,
            "hybrid_override_pattern": "ME*M-",
            "mamba_head_dim": 12,
            "mamba_num_heads": 4,
            "mlp_hidden_act": "relu2",
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 48,
            "n_groups": 2,
            "n_routed_experts": 5,
            "n_shared_experts": 1,
            "num_experts_per_tok": 3,
            "routed_scaling_factor": 2.5,
            "sliding_window": None,
            "ssm_state_size": 8,
        },
    ),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        PLAIN
        | LOCAL_EXPERTS
        | MULTIPLIERS
        | {
            "layer_types": ["mamba", "attention"],
            "mamba_chunk_size": 16,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_n_groups": 1,
            "mamba_n_heads": 8,
            "position_embedding_type": "nope",
            "rope_scaling": None,
            "shared_intermediate_size": 48,
        },
    ),
    "kimi_linear": ("KimiLinearForCausalLM", KIMI_LINEAR),
    "bailing_hybrid": ("BailingMoeV3ForCausalLM", LING3),
    "lfm2": (
        "Lfm2ForCausalLM",
        {key: value for key, value in PLAIN.items() if key != "intermediate_size"}
        | {
            "block_auto_adjust_ff_dim": True,
            "block_dim": 64,
            "block_ff_dim": 130,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 32,
            "conv_L_cache": 3,
            "conv_bias": False,
            "conv_dim": 64,
            "full_attn_idxs": [1],
            "norm_eps": 1e-5,
            "num_heads": 4,
        },
    ),
}
PUBLISHED |= published.KEYS
# What the published values mean, spelt out for releases of transformers that misread them.
MEANT = {
    "gemma": {"hidden_act": "gelu_pytorch_tanh"},
    "minimax_m2": {"use_mtp": False},  # `generate` takes it for an option of its own
    "phi3": {"rope_scaling": PUBLISHED["phi3"][1]["rope_scaling"] | {"type": "longrope"}},
}
# Without these, transformers cannot run the family's default config either.
NO_DEFAULT = {
    "glm4_moe": {"head_dim": 128},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
}


def build(model_type, **changes):
    return kit.build(model_type, **PUBLISHED[model_type][1] | MEANT.get(model_type, {}) | changes)


def publish(folder, model_type, **changes):
    name, keys = PUBLISHED[model_type]
    return kit.write(folder, {"model_type": model_type, "architectures": [name]} | keys | changes)


def test_every_family_without_a_reference_of_its_own_is_here():
    native = {a.model_type for a in kit.shipped().values() if a.reference is None}
    assert native <= {*PUBLISHED, *published.WRAPPED}


@pytest.mark.sample(8)
@pytest.mark.parametrize("model_type", PUBLISHED)
def test_as_saved_and_as_published(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path)
    kit.assert_matches(tmp_path, reference)
    assert kit.load(tmp_path).architecture.model_type == model_type
    kit.assert_matches(publish(tmp_path, model_type), reference)


@pytest.mark.parametrize(
    "model_type", ["olmoe", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "exaone", "gpt_neox"]
)
def test_under_the_names_that_transformers_holds_in_memory(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path, save_original_format=False)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.sample(8)
@pytest.mark.parametrize("model_type", PUBLISHED)
def test_a_config_with_no_keys_means_transformers_defaults(tmp_path, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    needed = NO_DEFAULT.get(model_type, {})
    stated = json.loads(transformers.AutoConfig.for_model(model_type, **needed).to_json_string())
    outlines = []
    for config in stated, {"model_type": model_type} | needed:
        plan = Blueprint.read(Source(kit.write(tmp_path, config)), None)
        outlines.append((repr(plan.module), plan.config.max_position_embeddings))
    assert outlines[0] == outlines[1]


def test_longrope_on_both_sides_of_its_threshold_in_one_batch(tmp_path):
    """Requests below, at and past 16 tokens; two cross it while decoding, and share a prefix."""
    reference = build("phi3", sliding_window=None)
    reference.save_pretrained(tmp_path)
    requests = [
        (kit.ids(length), prompt) for length, prompt in [(12, 8), (24, 14), (22, 16), (30, 24)]
    ]
    requests.append((kit.ids(20, seed=1), 17))
    for chunk in None, 5:
        with kit.load(tmp_path, max_batch_tokens=chunk) as model:
            prompts = [tokens[:prompt] for tokens, prompt in requests]
            for tokens, logits in zip(prompts, model.logits(prompts), strict=True):
                kit.assert_close(logits, kit.forward(reference, tokens))
            for (tokens, prompt), rows in zip(requests, kit.decoded(model, *requests), strict=True):
                # Phi-3 recomputes every key, so a step equals one pass over all before it.
                steps = [kit.forward(reference, tokens[:n])[-1] for n in range(prompt, len(tokens))]
                kit.assert_close(rows, torch.stack(steps))


@pytest.mark.parametrize("model_type", ["llama", "exaone"])
def test_rope_is_neox_style_false_pairs_neighbouring_rows(tmp_path, model_type):
    reference = build(model_type)
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    neighbours = [row // 2 + 8 * (row % 2) for row in range(16)]
    for name, tensor in tensors.items():
        if "q_proj" in name or "k_proj" in name:
            tensors[name] = tensor.view(-1, 16, 64)[:, neighbours].view(-1, 64)
    config = reference.config.to_dict() | {"rope_is_neox_style": False}
    kit.assert_gives(kit.write(tmp_path, config, tensors), kit.forward(reference, kit.ids()))


@pytest.mark.parametrize("table", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2}])
def test_ministral3_scales_its_queries_without_yarn_too(tmp_path, table):
    table = table | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 8}
    reference = build("ministral3", rope_parameters=table)
    reference.save_pretrained(tmp_path)
    kit.assert_matches(tmp_path, reference)


def test_mistral_with_layer_types_is_ministral(tmp_path):
    keys = {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]}
    reference = kit.build("ministral", **PUBLISHED["mistral"][1] | keys)
    reference.save_pretrained(tmp_path)
    kit.assert_matches(tmp_path, reference)
    kit.assert_matches(publish(tmp_path, "mistral", **keys), reference)


@pytest.mark.parametrize("model_type", ["qwen2", "qwen2_moe", "qwen3_moe", "smollm3"])
@pytest.mark.parametrize("on", [False, True])
def test_a_window_counts_only_with_use_sliding_window(tmp_path, model_type, on):
    keys = {"sliding_window": 7, "use_sliding_window": on}
    reference = build(model_type, **keys)
    reference.save_pretrained(tmp_path)
    expected = kit.forward(reference, kit.ids())
    kit.assert_gives(tmp_path, expected)
    kit.assert_gives(publish(tmp_path, model_type, **keys), expected)


@pytest.mark.parametrize(
    "reference_keys, keys",
    [
        ({}, {"layer_types": None}),
        (
            {"sliding_window": None, "layer_types": ["full_attention"] * 4},
            {"sliding_window": None, "layer_types": None, "sliding_window_pattern": None},
        ),
    ],
)
def test_exaone4_without_layer_types(tmp_path, reference_keys, keys):
    reference = build("exaone4", **reference_keys)
    reference.save_pretrained(tmp_path)
    kit.assert_gives(publish(tmp_path, "exaone4", **keys), kit.forward(reference, kit.ids()))


def test_olmo3_gives_its_old_rope_base_to_every_layer_and_its_scaling_to_the_full_ones(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 100.0}
    linear = plain | {"rope_type": "linear", "factor": 4.0}
    keys = SIZES | {"num_hidden_layers": 4, "sliding_window": 7}
    tables = {"sliding_attention": plain, "full_attention": linear}
    reference = kit.build("olmo3", **keys, rope_parameters=tables)
    reference.save_pretrained(tmp_path)
    old = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    for spelling in old, {"rope_parameters": linear}:
        kit.write(tmp_path, keys | spelling | {"model_type": "olmo3"})
        kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_dbrx_uses_its_published_rope_base_even_after_transformers_saved_it(tmp_path):
    attention = {"clip_qkv": 1.5, "kv_n_heads": 2, "rope_theta": 100}
    expected = kit.forward(build("dbrx", attn_config=attention, rope_theta=100.0), kit.ids())
    build("dbrx", attn_config=attention).save_pretrained(tmp_path)
    kit.assert_gives(tmp_path, expected)
    assert kit.check(tmp_path)["passed"]
    kit.assert_gives(publish(tmp_path, "dbrx", attn_config=attention), expected)


def test_dbrx_without_a_clip(tmp_path):
    reference = build("dbrx", attn_config={"clip_qkv": 1e9, "kv_n_heads": 2, "rope_theta": 10000})
    reference.save_pretrained(tmp_path)
    publish(tmp_path, "dbrx", attn_config={"kv_n_heads": 2})
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("layout", ["saved", "in memory", "published"])
def test_gemma3_from_a_multimodal_checkpoint(tmp_path, layout, tied):
    text = PUBLISHED["gemma3_text"][1] | {"tie_word_embeddings": tied}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    keys = {"vision_config": vision, "mm_tokens_per_image": 4, "tie_word_embeddings": tied}
    reference = kit.build("gemma3", text_config=text, **keys)
    reference.save_pretrained(tmp_path, save_original_format=layout == "saved")
    if layout == "published":
        names = {
            "model.language_model.": "language_model.model.",
            "lm_head": "language_model.lm_head",
        }
        names |= {"model.vision_tower": "vision_tower", "model.multi_modal": "multi_modal"}
        tensors = kit.renamed(load_file(tmp_path / "model.safetensors"), names)
        config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
        config |= {"text_config": text | {"model_type": "gemma3_text"}, "vision_config": vision}
        kit.write(tmp_path, config, tensors)
    with pytest.warns(archzoo.ArchzooWarning, match="without .* vision tensors"):
        kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_bigcode"])
def test_old_gpt2_files_lack_the_prefix_and_hold_masks(tmp_path, model_type):
    reference = build(model_type)
    mask = "h.0.attn.bias" if model_type == "gpt2" else "bias"
    tensors = reference.transformer.state_dict() | {mask: torch.ones(64, 64).tril()}
    kit.write(tmp_path, reference.config.to_dict(), tensors)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))
    with pytest.raises(archzoo.ArchzooError, match="64 positions"):
        kit.load(tmp_path, max_length=65)


@pytest.mark.parametrize("keys", [{"n_embd": 512}, {"head_dim": 16}])
def test_codegen_is_not_taken_for_codegen2_by_its_sizes_or_another_head_dim(tmp_path, keys):
    reference = build("codegen", **keys)
    reference.save_pretrained(tmp_path)
    kit.assert_gives(tmp_path, kit.forward(reference, kit.ids()))


def test_rwkv_rescales_before_a_projection_overflows_float16(tmp_path):
    reference = build("rwkv", num_hidden_layers=6, rescale_every=1)
    last = reference.rwkv.blocks[-1]
    for linear in last.attention.output, last.feed_forward.value:
        linear.weight.mul_(2**16)
    reference.save_pretrained(tmp_path)
    expected = kit.forward(reference, kit.ids())
    with kit.load(tmp_path, dtype="float16") as model:
        torch.testing.assert_close(model.logits([kit.ids()])[0], expected, atol=0.05, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bloom", "falcon_mamba", "mamba", "mamba2"])
def test_max_length_may_pass_the_default_where_no_limit_is_stated(tmp_path, model_type):
    reference, tokens = build(model_type), kit.ids(2060)
    reference.save_pretrained(tmp_path)
    with kit.load(tmp_path, max_length=None, cache_tokens=4096) as model:
        assert model.max_length == 2048
    with kit.load(tmp_path, max_length=4096, cache_tokens=4096) as model:
        kit.assert_close(model.logits([tokens])[0], kit.forward(reference, tokens))
