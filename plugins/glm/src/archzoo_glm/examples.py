"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

SIZES: dict[str, object] = {"vocab_size": 97, "hidden_size": 64, "num_attention_heads": 4}
TINY = SIZES | {
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_theta": 100.0,
    "pad_token_id": 0,
}
CHAT = SIZES | {"padded_vocab_size": 97, "ffn_hidden_size": 96, "num_layers": 2, "kv_channels": 16}
GROUPED = {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True}

GLM = [
    TINY,
    TINY | {"attention_bias": False, "partial_rotary_factor": 0.75, "tie_word_embeddings": True},
]
CHATGLM = [
    CHAT | GROUPED | {"_name_or_path": "THUDM/chatglm2-6b-32k", "rope_ratio": 16},
    CHAT | GROUPED | {"_name_or_path": "THUDM/chatglm3-6b-32k", "rope_ratio": 50},
    CHAT,
]

_EXPERTS = TINY | {"moe_intermediate_size": 32, "n_routed_experts": 6, "num_experts_per_tok": 2}
GLM4_MOE = [
    _EXPERTS | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    _EXPERTS
    | {"head_dim": 32, "n_shared_experts": 2, "norm_topk_prob": False}
    | {"n_group": 3, "topk_group": 2, "partial_rotary_factor": 0.75},
]

_LATENT = SIZES | {
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "rope_theta": 100.0,
}
GLM4_MOE_LITE = [
    _LATENT,
    _LATENT
    | {"mlp_layer_types": ["sparse", "dense"], "q_lora_rank": None, "rope_interleave": False}
    | {"n_group": 2, "attention_bias": True, "tie_word_embeddings": True},
]

_INDEXED = _LATENT | {"first_k_dense_replace": 1, "index_topk": 6}
_INDEXED |= {"index_n_heads": 3, "index_head_dim": 12}
GLM_MOE_DSA = [
    _INDEXED | {"indexer_types": ["full", "shared"]},
    _INDEXED | {"num_hidden_layers": 4, "index_topk_freq": 2, "tie_word_embeddings": True},
    _INDEXED | {"num_hidden_layers": 3, "index_topk_pattern": "FSF", "attention_bias": True},
]

_NEXT = {name: value for name, value in _LATENT.items() if "rope" not in name}
_NEXT |= {"index_topk": 8, "index_kpool": 4, "index_n_heads": 3, "index_head_dim": 12}
_NEXT |= {"linear_num_heads": 2, "linear_head_dim": 16, "swiglu_limit": 1.5, "hc_mult": 2}
_NEXT |= {"hc_sinkhorn_iters": 3, "mlp_layer_types": ["dense", "sparse"]}
GLM5_NEXT = [
    _NEXT | {"layer_types": ["linear_attention", "indexed_attention"]},
    _NEXT | {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"]},
]
