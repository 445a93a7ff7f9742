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

ERNIE4_5 = [
    TINY | {"head_dim": 32},
    TINY | {"head_dim": 16, "use_bias": True, "tie_word_embeddings": False},
]

EXPERTS = TINY | {"moe_intermediate_size": 32, "moe_num_experts": 6, "moe_k": 2}
ERNIE4_5_MOE = [
    EXPERTS,
    EXPERTS
    | {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "tie_word_embeddings": False},
]
