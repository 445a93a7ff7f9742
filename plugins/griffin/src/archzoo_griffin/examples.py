"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}

WINDOWED = TINY | {"intermediate_size": 192, "attention_window_size": 8, "logits_soft_cap": 3.0}
RECURRENT_GEMMA = [
    WINDOWED | {"block_types": ["recurrent", "attention"]},
    WINDOWED
    | {"block_types": ["attention", "recurrent"], "attention_bias": True, "conv1d_width": 3},
]
