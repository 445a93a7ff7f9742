"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}

MINIMAX_M2 = [
    TINY | {"rotary_dim": 8},
    TINY | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
]
