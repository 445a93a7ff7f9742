"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "qk_scale_factor": 1.5,
    "output_multiplier": 0.8,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
MUSE_GLIMMER = [TINY, TINY | {"layer_rope_theta": [0, 100.0], "attention_bias": True}]
MUSE_SPARK = [
    TINY
    | {
        "mlp_layer_types": ["dense", "sparse"],
        "moe_hidden_size": 48,
        "moe_intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.5,
        "residual_gate_temperature": 2.0,
    }
]
