"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {"vocab_size": 97, "n_embd": 64, "dff": 96, "n_layer": 2, "n_head": 4}
CTRL = [TINY, TINY | {"tie_word_embeddings": False}]
