"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}

MINISTRAL3 = [TINY, TINY | {"sliding_window": 8, "tie_word_embeddings": True}]

LATENT = {name: value for name, value in TINY.items() if name != "head_dim"} | {
    "moe_intermediate_size": 32,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
}
MISTRAL4 = [
    LATENT,
    LATENT | {"first_k_dense_replace": 1, "q_lora_rank": None, "norm_topk_prob": False},
]

_LARGE = {name: LATENT[name] for name in LATENT if name not in ("q_lora_rank", "rope_parameters")}
_LARGE |= {"index_topk": 6, "index_n_heads": 3, "index_head_dim": 12}
MISTRAL_LARGE4 = [
    _LARGE | {"no_rope_layers": [1, 0], "final_logit_softcapping": 4.0},
    _LARGE
    | {
        "num_hidden_layers": 3,
        "kv_source_layers": [0, 0, 0],
        "indexer_types": ["full", "shared", "full"],
        "attention_bias": True,
        "routed_scaling_factor": 1.5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
]
