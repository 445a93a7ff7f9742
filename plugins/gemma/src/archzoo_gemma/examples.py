"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
WINDOWED = TINY | {"sliding_window": 8, "query_pre_attn_scalar": 24}
UNTIED = {"tie_word_embeddings": False, "attention_bias": True}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
NO_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
FULL_FIRST = {"layer_types": ["full_attention", "sliding_attention"]}
OLD_ROPES = {
    "rope_theta": 1000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
NEW_ROPES = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}

GEMMA = [TINY | {"rope_theta": 100.0, "hidden_act": "gelu"}, TINY | UNTIED]
GEMMA2 = [WINDOWED | CAPS | {"rope_theta": 100.0}, WINDOWED | NO_CAPS | FULL_FIRST | UNTIED]
GEMMA3 = [
    WINDOWED | OLD_ROPES | {"sliding_window_pattern": 2},
    WINDOWED | NEW_ROPES | FULL_FIRST | UNTIED | {"final_logit_softcapping": 3.0},
]

TWO_HEAD_SIZES = TINY | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
SHARED_KV = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
PER_LAYER = {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 32}
EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}

GEMMA4_UNIFIED = [TWO_HEAD_SIZES | K_AS_V | UNTIED, TWO_HEAD_SIZES | SHARED_KV]
GEMMA4 = [TWO_HEAD_SIZES | K_AS_V | UNTIED | EXPERTS, TWO_HEAD_SIZES | SHARED_KV | PER_LAYER]

VAULTGEMMA = GEMMA2

ALTUP = TINY | {
    "head_dim": 16,
    "sliding_window": 8,
    "vocab_size_per_layer_input": 90,
    "hidden_size_per_layer_input": 16,
    "laurel_rank": 16,
    "final_logit_softcapping": 3.0,
}
GEMMA3N_TEXT = [
    ALTUP
    | OLD_ROPES
    | {
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "activation_sparsity_pattern": [0.6, 0.0, 0.0],
    },
    ALTUP
    | UNTIED
    | {"num_kv_shared_layers": 0, "altup_num_inputs": 3, "altup_correct_scale": False},
]
