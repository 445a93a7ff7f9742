"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}

_ADDS = {
    "full_attn_alpha_factor": 1.5,
    "full_attn_beta_factor": 0.8,
    "linear_attn_alpha_factor": 1.2,
    "linear_attn_beta_factor": 0.7,
    "mlp_alpha_factor": 1.4,
    "mlp_beta_factor": 0.9,
}
MINIMAX = [
    TINY | {"block_size": 16},
    TINY | _ADDS | {"layer_types": ["linear_attention", "full_attention"], "sliding_window": 8},
]

MINIMAX_M2 = [
    TINY | {"rotary_dim": 8},
    TINY | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
]

_M3 = TINY | {
    "intermediate_size": 32,
    "dense_intermediate_size": 96,
    "shared_intermediate_size": 64,
}
_M3 |= {"swiglu_limit": 1.0, "partial_rotary_factor": 0.5}
_INDEX = {"index_n_heads": 2, "index_head_dim": 12, "index_block_size": 3, "index_topk_blocks": 3}
_PUBLISHED_INDEX = {
    "sparse_attention_freq": [0, 1],
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 12,
    "sparse_block_size": 4,
    "sparse_topk_blocks": 2,
    "sparse_local_block": 0,
}
MINIMAX_M3 = [
    _M3
    | _INDEX
    | {"layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense", "sparse"]},
    _M3 | {"sparse_attention_config": _PUBLISHED_INDEX, "moe_layer_freq": [1, 0]},
]
