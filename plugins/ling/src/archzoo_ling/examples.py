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
    "head_dim": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "rope_theta": 100.0,
}
LIMITS = {"expert_swiglu_limit_list": [0, 0.6], "share_expert_swiglu_limit_list": [0, 0.4]}
BAILING_HYBRID = [
    TINY | LIMITS | {"layer_group_size": 2, "kda_lower_bound": -0.5},
    TINY
    | {"layer_types": ["full_attention", "linear_attention"], "q_lora_rank": 48}
    | {"kda_safe_gate": False, "short_conv_kernel_size": 3, "attention_bias": True},
]
