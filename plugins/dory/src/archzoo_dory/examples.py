"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "initializer_range": 0.8,
    "ngpt_alpha_init": 0.3,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "default", "rope_theta": 900.0},
    },
}
DORY = [
    TINY
    | {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    TINY
    | {
        "num_hidden_layers": 2,
        "n_input_layers": 0,
        "n_output_layers": 0,
        "attention_bias": True,
        "mlp_bias": True,
    },
]
