"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "share_expert_dim": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_sliding_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["full_attention", "sliding_attention"],
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "pad_token_id": 1,
}
STEP3P5 = [
    TINY
    | {
        "mlp_layer_types": ["dense", "sparse"],
        "rope_theta": [900.0, 100.0],
        "partial_rotary_factors": [0.5, 1.0],
        "swiglu_limits": [0.0, 1.0],
        "swiglu_limits_shared": [1.5, 0.8],
        "moe_router_scaling_factor": 1.5,
    },
    TINY | {"moe_layers_enum": "0", "rope_theta": 100.0, "attention_bias": True, "mlp_bias": True},
]
