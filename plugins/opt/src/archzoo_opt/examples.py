"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "ffn_dim": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
OPT = [
    TINY,
    TINY | {"do_layer_norm_before": False, "enable_bias": False, "tie_word_embeddings": False},
    TINY | {"word_embed_proj_dim": 32},
]

SINUSOIDAL: dict[str, object] = {
    "vocab_size": 97,
    "d_model": 64,
    "ffn_dim": 96,
    "num_layers": 2,
    "attention_heads": 4,
}
XGLM = [SINUSOIDAL, SINUSOIDAL | {"scale_embedding": False, "tie_word_embeddings": False}]
