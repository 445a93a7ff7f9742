"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
OPTIONS = {
    "mlp_layer_types": ["sparse", "dense"],
    "num_shared_experts": 2,
    "attention_bias": True,
    "tie_word_embeddings": True,
}

HY_V3 = [TINY, TINY | OPTIONS]

_INDEXED: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "index_topk": 6,
    "index_n_heads": 3,
    "index_head_dim": 12,
    "swiglu_limit": 0.8,
    "rope_theta": 100.0,
}
HY_V4 = [
    _INDEXED | {"num_hidden_layers": 3, "hc_eps": 0.05},
    _INDEXED
    | OPTIONS
    | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
    | {"hc_mult": 3, "hc_magnitude": 1.2},
]

DENSE: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rope_theta": 100.0,
}
LATENT = DENSE | {
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
YOUTU = [LATENT, LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}]

V1 = DENSE | {"num_key_value_heads": 2, "head_dim": 16}
ALPHA = {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 10.0}, "attention_bias": True}
HUNYUAN_V1_DENSE = [V1, V1 | ALPHA]

HUNYUAN_V1_MOE = [
    V1 | {"num_experts": 6, "moe_topk": 2},
    V1 | ALPHA | {"num_experts": 6, "moe_topk": 3},
]
