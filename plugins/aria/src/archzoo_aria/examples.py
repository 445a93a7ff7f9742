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

EXPERTS = TINY | {"intermediate_size": 32, "moe_num_experts": 6}
ARIA_TEXT = [
    EXPERTS,
    EXPERTS | {"moe_topk": 3, "moe_num_shared_experts": 1, "attention_bias": True},
]
