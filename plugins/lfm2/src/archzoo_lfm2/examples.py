"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}
LFM2 = [
    TINY
    | {"block_ff_dim": 80, "block_ffn_dim_multiplier": 1.5, "block_multiple_of": 32}
    | {"full_attn_idxs": [1]},
    TINY
    | {"intermediate_size": 96, "block_auto_adjust_ff_dim": False, "tie_embedding": False}
    | {"layer_types": ["full_attention", "conv"], "conv_bias": True, "conv_L_cache": 4},
]
