"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "num_experts": 6,
    "num_experts_per_tok": 2,
}
WINDOWS = {
    "layer_types": ["full_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [4, 8],
    "rope_parameters": {
        "full_attention": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.5,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
LAGUNA = [
    TINY | WINDOWS | {"moe_routed_scaling_factor": 2.5},
    TINY | {"gating": "per-element", "moe_router_logit_softcapping": 2.0, "attention_bias": True},
]
