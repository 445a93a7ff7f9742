"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {"vocab_size": 97, "d_model": 64, "n_layers": 2, "n_heads": 4}
MPT = [
    TINY,
    TINY | {"d_model": 96, "n_heads": 6, "attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.125}},
    TINY | {"attn_config": {"alibi_bias_max": 16}},
]
