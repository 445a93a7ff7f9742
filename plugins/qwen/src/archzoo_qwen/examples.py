"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

SIZES: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TINY = SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "sliding_window": 8,
    "max_window_layers": 1,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
OLD_YARN = {"rope_theta": 100.0, "rope_scaling": YARN | {"type": "yarn"}}
NEW_YARN = {
    "rope_parameters": YARN
    | {"rope_type": "yarn", "rope_theta": 100.0, "truncate": False, "beta_fast": 4.0}
}
FIRST = SIZES | {
    "intermediate_size": 192,
    "kv_channels": 16,
    "rotary_emb_base": 100,
    "seq_length": 12,
}

QWEN = [
    FIRST | {"use_dynamic_ntk": True, "use_logn_attn": True},
    FIRST | {"use_dynamic_ntk": False, "use_logn_attn": False, "no_bias": False},
    FIRST | {"rotary_pct": 0.5, "tie_word_embeddings": True},
]
QWEN2 = [
    TINY | {"rope_theta": 100.0},
    TINY | OLD_YARN | {"use_sliding_window": True, "tie_word_embeddings": True},
]
QWEN3 = [
    TINY | {"rope_theta": 100.0, "head_dim": 32},
    TINY | NEW_YARN | {"head_dim": 16, "attention_bias": True, "use_sliding_window": True},
]
