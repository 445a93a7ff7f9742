"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
}
NEMOTRON_H = [
    TINY | {"hybrid_override_pattern": "M-*E", "routed_scaling_factor": 2.5},
    TINY
    | {"layers_block_type": ["mamba", "moe", "attention", "mamba"], "moe_latent_size": 32}
    | {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "mlp_bias": True}
    | {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3},
]

DENSE: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}
NEMOTRON = [DENSE, DENSE | {"head_dim": 32, "attention_bias": True, "mlp_bias": True}]
