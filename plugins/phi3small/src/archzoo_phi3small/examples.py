"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "ff_intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_embedding_base": 100,
    "gegelu_limit": 1.0,
    "mup_attn_multiplier": 3.0,
    "mup_embedding_multiplier": 4.0,
    "mup_width_multiplier": 2.0,
    "blocksparse_block_size": 4,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 8,
}
ALL_SPARSE = {
    "dense_attention_every_n_layers": None,
    "blocksparse_homo_head_pattern": True,
    "blocksparse_vert_stride": 3,
}
LONGROPE = {
    "type": "su",
    "original_max_position_embeddings": 24,
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
    "short_mscale": 1.0,
    "long_mscale": 1.25,
}

PHI3SMALL = [
    TINY,
    TINY | ALL_SPARSE | {"mup_use_scaling": False, "rope_position_scale": 0.5},
    TINY | {"rope_scaling": LONGROPE, "tie_word_embeddings": False},
]
