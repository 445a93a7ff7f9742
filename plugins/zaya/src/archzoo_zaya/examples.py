"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "router_hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "rope_parameters": {
        "hybrid": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
        "hybrid_sliding": {"rope_type": "default", "rope_theta": 100.0},
    },
}
ZAYA = [
    TINY | {"tie_word_embeddings": False},
    TINY
    | {
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window": 8,
        "cca_time0": 3,
        "lm_head_bias": True,
    },
]
