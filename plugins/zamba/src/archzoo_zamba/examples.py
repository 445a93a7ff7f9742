"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "mamba_d_state": 16,
}
PATTERN = {"layers_block_type": ["hybrid", "mamba", "hybrid", "hybrid"]}
APART = {"tie_word_embeddings": False}

_ZAMBA = TINY | {"mamba_dt_rank": 8}
ZAMBA = [
    _ZAMBA | {"attn_layer_period": 2, "attn_layer_offset": 0},
    _ZAMBA | PATTERN | APART | {"num_key_value_heads": 2, "mamba_proj_bias": True},
]

_ZAMBA2 = TINY | PATTERN | {"n_mamba_heads": 4, "adapter_rank": 8, "chunk_size": 16}
ZAMBA2 = [
    _ZAMBA2 | {"use_shared_attention_adapter": True, "use_mem_rope": True, "rope_theta": 100.0},
    _ZAMBA2 | {"num_mem_blocks": 2, "mamba_ngroups": 2, "add_bias_linear": True},
]
