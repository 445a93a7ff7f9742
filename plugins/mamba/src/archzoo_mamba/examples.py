"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 2}
OPTIONS = {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3}
MAMBA = [
    TINY | {"time_step_rank": 16},
    TINY | OPTIONS | {"state_size": 12, "tie_word_embeddings": False},
]

HEADS = TINY | {"num_heads": 4, "head_dim": 32, "state_size": 16, "chunk_size": 16}
MAMBA2 = [HEADS | {"n_groups": 1}, HEADS | OPTIONS | {"n_groups": 2}]
