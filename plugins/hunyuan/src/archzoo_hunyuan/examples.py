"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
OPTIONS = {
    "mlp_layer_types": ["sparse", "dense"],
    "num_shared_experts": 2,
    "attention_bias": True,
    "tie_word_embeddings": True,
}

HY_V3 = [TINY, TINY | OPTIONS]
