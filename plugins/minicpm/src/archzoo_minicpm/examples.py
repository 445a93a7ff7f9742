"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}

EXPERTS = TINY | {
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
}
MINICPM5_MOE = [
    EXPERTS,
    EXPERTS
    | {
        "attention_bias": True,
        "n_group": 3,
        "topk_group": 2,
        "mlp_layer_types": ["sparse", "dense"],
    },
]

LATENT = TINY | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "dim_model_base": 32,
}
MINICPM3 = [
    LATENT,
    LATENT
    | {"q_lora_rank": None, "v_head_dim": 24, "attention_bias": True, "tie_word_embeddings": False},
]
