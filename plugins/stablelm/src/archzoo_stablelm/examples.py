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

STABLELM = [
    TINY | {"use_qkv_bias": True},
    TINY | {"use_parallel_residual": True, "partial_rotary_factor": 0.5, "qk_layernorm": True},
]
