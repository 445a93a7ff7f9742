"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

from archzoo_deepseek.examples import INDEXED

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
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
}
DOTS1 = [
    EXPERTS | {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    EXPERTS | {"max_window_layers": 1, "sliding_window": 8, "n_group": 3, "topk_group": 2},
]

_NOTE = INDEXED | {
    "shared_experts_intermediate_size": 40,
    "sliding_window": 8,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 24,
    "swa_kv_lora_rank": 48,
    "swa_head_dim": 36,
    "swa_qk_nope_head_dim": 24,
    "swa_v_head_dim": 16,
    "swa_rope_theta": 30.0,
}
DOTS3_NOTE = [
    _NOTE | {"layer_types": ["indexed_attention", "sliding_attention"]},
    _NOTE | {"num_hidden_layers": 3, "use_dsa": False, "attention_bias": True},
]
