"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
}

GPT_OSS = [
    TINY | {"max_position_embeddings": 256, "rope_theta": 100.0, "rope_scaling": YARN},
    TINY
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "attention_bias": False,
        "tie_word_embeddings": True,
        "swiglu_limit": 1.0,
    },
]
