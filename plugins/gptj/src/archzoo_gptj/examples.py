"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

J: dict[str, object] = {"vocab_size": 97, "n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4}
NEOX: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
OLD_LINEAR = {
    "rotary_emb_base": 100,
    "rotary_pct": 0.75,
    "rope_scaling": {"type": "linear", "factor": 4.0},
}
NEW_DYNAMIC = {
    "max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "dynamic",
        "rope_theta": 100.0,
        "factor": 2.0,
        "partial_rotary_factor": 0.5,
    },
}

GPTJ = [J | {"rotary_dim": 8}, J | {"rotary_dim": 16, "tie_word_embeddings": True}]
GPT_NEOX = [
    NEOX | {"rotary_emb_base": 100},
    NEOX | OLD_LINEAR | {"use_parallel_residual": False, "attention_bias": False},
    NEOX | NEW_DYNAMIC | {"tie_word_embeddings": True},
]

FOUR_GROUPS: dict[str, object] = {
    "vocab_size": 97,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
    "rotary_dim": 8,
}
EIGHT_HEADS = FOUR_GROUPS | {"n_head": 8, "rotary_dim": 4, "n_inner": 96}
CODEGEN = [FOUR_GROUPS, EIGHT_HEADS, EIGHT_HEADS | {"head_dim": 128}]

JAPANESE: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_multiple_size": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "rotary_emb_base": 100,
}
GPT_NEOX_JAPANESE = [JAPANESE, JAPANESE | {"rotary_pct": 0.5, "tie_word_embeddings": False}]
