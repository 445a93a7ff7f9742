"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LONGROPE = {
    "max_position_embeddings": 96,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": 24,
        "short_factor": [1 + pair / 8 for pair in range(8)],
        "long_factor": [2.0 + pair for pair in range(8)],
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
BY_LAYER_TYPE = {
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": YARN | {"rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}

OLMO2 = [
    TINY | {"rope_theta": 100.0},
    TINY | LONGROPE | {"attention_bias": True, "tie_word_embeddings": True},
]
OLMO3 = [
    TINY | BY_LAYER_TYPE | {"sliding_window": 8},
    TINY | {"num_hidden_layers": 4, "sliding_window": 8, "rope_theta": 5e5, "rope_scaling": YARN},
]
