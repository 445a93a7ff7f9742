"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "mamba_dt_rank": 16,
    "attn_layer_period": 2,
    "use_mamba_kernels": False,
}
JAMBA = [
    TINY | {"attn_layer_offset": 1},
    TINY | {"attn_layer_offset": 0, "num_experts": 1, "mamba_proj_bias": True},
]
