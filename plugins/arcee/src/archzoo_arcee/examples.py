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

ARCEE = [TINY, TINY | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}]

EXPERTS = TINY | {
    "head_dim": 16,
    "sliding_window": 8,
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
}
AFMOE = [
    EXPERTS | {"global_attn_every_n_layers": 2, "mup_enabled": True, "route_scale": 2.5},
    EXPERTS | {"num_dense_layers": 0, "num_shared_experts": 1, "attention_bias": True},
]
