"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {"vocab_size": 97, "hidden_size": 64, "n_layer": 2, "n_head": 4}
BLOOM = [
    TINY,
    TINY
    | {
        "hidden_size": 96,
        "n_head": 6,
        "apply_residual_connection_post_layernorm": True,
        "tie_word_embeddings": False,
    },
]
