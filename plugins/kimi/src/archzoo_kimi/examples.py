"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "num_experts": 8,
    "num_experts_per_token": 3,
}
LINEAR = {"num_heads": 4, "head_dim": 24, "kda_layers": [2], "full_attn_layers": [1]}
KIMI_LINEAR = [
    TINY
    | {"layer_types": ["linear_attention", "full_attention"], "q_lora_rank": 48}
    | {"linear_num_heads": 4, "linear_head_dim": 24, "linear_conv_kernel_dim": 3}
    | {"num_expert_group": 4, "topk_group": 2, "moe_renormalize": False, "attention_bias": True},
    TINY | {"linear_attn_config": LINEAR},
]
