"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
}
OPTIONS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "mlp_layer_types": ["sparse", "dense"],
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 100.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
    "n_group": 2,
    "attention_bias": True,
    "tie_word_embeddings": True,
}

MIMO_V2_FLASH = [TINY, TINY | OPTIONS]
