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
    "bos_token_id": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
CWM = [TINY, TINY | {"mlp_bias": True, "layer_types": ["sliding_attention", "full_attention"]}]
