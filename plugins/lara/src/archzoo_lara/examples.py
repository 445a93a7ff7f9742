"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
LARA_MINI = [
    TINY,
    TINY
    | {
        "layer_types": ["full_attention", "linear_attention"],
        "norm_topk_prob": False,
        "attention_bias": True,
    },
]
