"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 100.0,
}
MOLMO3 = [TINY, TINY | {"qk_norm_type": "olmo"}]
MOLMO2 = [
    TINY | {"additional_vocab_size": 7},
    TINY
    | {
        "qk_norm_type": "olmo",
        "norm_after": True,
        "attention_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_scaling_layers": [1],
    },
]
