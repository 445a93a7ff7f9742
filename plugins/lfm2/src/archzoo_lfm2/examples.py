"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}
LFM2 = [
    TINY
    | {"block_ff_dim": 80, "block_ffn_dim_multiplier": 1.5, "block_multiple_of": 32}
    | {"full_attn_idxs": [1]},
    TINY
    | {"intermediate_size": 96, "block_auto_adjust_ff_dim": False, "tie_embedding": False}
    | {"layer_types": ["full_attention", "conv"], "conv_bias": True, "conv_L_cache": 4},
]

EXPERTS = TINY | {
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "num_dense_layers": 1,
}
LFM2_MOE = [
    EXPERTS | {"layer_types": ["conv", "full_attention"]},
    EXPERTS
    | {
        "layer_types": ["full_attention", "conv"],
        "use_expert_bias": False,
        "routed_scaling_factor": 2.0,
        "conv_bias": True,
    },
]

THREE = {name: value for name, value in TINY.items() if name != "rope_theta"} | {
    "intermediate_size": 96,
    "head_dim": 16,
    "sliding_window": 8,
}
ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
LFM3 = [
    THREE
    | {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "rope_parameters": ROPES,
    },
    THREE
    | {
        "layer_types": ["full_attention", "conv"],
        "use_attention_gate": False,
        "use_sandwich_norm": False,
        "attention_bias": True,
    },
]
