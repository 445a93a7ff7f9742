"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
    "logit_scale": 0.75,
}
UNTIED = {"tie_word_embeddings": False, "attention_bias": True}

COHERE = [TINY, TINY | UNTIED | {"use_qk_norm": True}]
COHERE2 = [
    TINY | {"sliding_window": 8, "sliding_window_pattern": 2},
    TINY | UNTIED | {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
]
