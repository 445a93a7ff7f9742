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
    "sliding_window": 8,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "num_experts": 6,
    "num_experts_per_tok": 2,
}
FLINT = [
    EXPERTS | {"layer_types": ["full_attention", "sliding_attention"], "mlp_only_layers": [0]},
    EXPERTS | {"num_hidden_layers": 4, "norm_topk_prob": False, "attention_bias": True},
]
