"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "ffn_hidden_size": 96,
    "expert_ffn_hidden_size": 32,
    "num_layers": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 24,
    "n_routed_experts": 6,
    "zero_expert_num": 3,
    "moe_topk": 3,
    "routed_scaling_factor": 2.0,
    "rope_theta": 100.0,
}
LONGCAT_FLASH = [TINY, TINY | {"zero_expert_num": 0, "attention_bias": True}]
