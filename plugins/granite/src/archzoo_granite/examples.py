"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.75,
    "logits_scaling": 2.0,
    "rope_theta": 100.0,
}
GRANITEMOEHYBRID = [
    TINY
    | {"layer_types": ["attention", "mamba"], "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "attention_bias": True}
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False},
    TINY
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    | {"num_local_experts": 6, "num_experts_per_tok": 3, "tie_word_embeddings": True},
]

DENSE = {name: value for name, value in TINY.items() if not name.startswith(("mamba", "shared"))}
WINDOWS = {"sliding_window": 8}
BASES = {"layer_rope_theta": [0, 30.0], "attention_bias": True}
GRANITE_SWA = [DENSE | WINDOWS, DENSE | WINDOWS | BASES | {"mlp_bias": True}]

SHARED = DENSE | {"num_local_experts": 6, "shared_intermediate_size": 96}
GRANITEMOESHARED = [SHARED, SHARED | {"shared_intermediate_size": 0, "tie_word_embeddings": True}]

GRANITEMOE_SWA = [SHARED | WINDOWS, SHARED | WINDOWS | BASES | {"shared_intermediate_size": 0}]

UNSCALED = {
    k: v for k, v in TINY.items() if not k.endswith(("multiplier", "scaling")) and "shared" not in k
}
BAMBA = [
    UNSCALED | {"attn_layer_indices": [1]},
    UNSCALED
    | {"attn_layer_indices": [0], "mamba_n_groups": 2, "mamba_proj_bias": True, "mlp_bias": True},
]
