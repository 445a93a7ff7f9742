"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": None,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_theta": 100.0,
}
# Two unequal constants, so that neither of YaRN's corrections is 1.
YARN = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 2.0,
    "mscale_all_dim": 0.8,
}
OTHERWISE = {
    "q_lora_rank": None,
    "rope_interleave": False,
    "attention_bias": True,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "norm_topk_prob": False,
    "routed_scaling_factor": 0.5,
}

DEEPSEEK_V3 = [TINY | {"max_position_embeddings": 64, "rope_scaling": YARN}, TINY | OTHERWISE]

DEEPSEEK_V2 = [
    TINY
    | {
        "max_position_embeddings": 64,
        "rope_scaling": YARN,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 2.0,
    },
    TINY | {"q_lora_rank": None, "attention_bias": True, "n_shared_experts": 1},
]

INDEXED = TINY | {
    "num_key_value_heads": 4,
    "index_topk": 6,
    "index_n_heads": 3,
    "index_head_dim": 12,
}
DEEPSEEK_V32 = [
    INDEXED | {"max_position_embeddings": 64, "rope_scaling": YARN, "index_topk": 13},
    INDEXED | {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"], "index_topk": 17},
]

_V4: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 5,
    "index_n_heads": 3,
    "index_head_dim": 12,
    "index_topk": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 2,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
    "rope_theta": 100.0,
    "compress_rope_theta": 300.0,
}
_RATES = {"compressed_sparse_attention": 3, "heavily_compressed_attention": 18}
DEEPSEEK_V4 = [
    _V4
    | {"compress_ratios": [0, 4], "num_hash_layers": 1, "hc_eps": 0.01}
    | {"max_position_embeddings": 64, "rope_scaling": YARN},
    _V4
    | {
        "layer_types": list(_RATES),
        "compress_rates": _RATES,
        "mlp_layer_types": ["moe", "hash_moe"],
    }
    | {"scoring_func": "sigmoid", "mlp_bias": True},
]
