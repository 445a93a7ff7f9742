"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 2}
RWKV = [TINY, TINY | {"intermediate_size": 96, "rescale_every": 0}]
