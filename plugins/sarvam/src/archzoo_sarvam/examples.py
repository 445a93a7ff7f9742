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

EXPERTS = TINY | {"moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2}
SARVAM_MOE = [
    EXPERTS | {"head_dim": 16},
    EXPERTS | {"head_dim": 32, "use_qkv_bias": True, "use_qk_norm": False, "num_shared_experts": 2},
]

LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
YARN = {
    "type": "deepseek_yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SARVAM_MLA = [
    LATENT | {"max_position_embeddings": 64, "rope_scaling": YARN},
    LATENT | {"q_lora_rank": 48, "num_shared_experts": 2},
]
