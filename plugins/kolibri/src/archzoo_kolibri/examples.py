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
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
KOLIBRI1 = [
    TINY | {"layer_types": ["sliding_attention", "full_attention"]},
    TINY | {"norm_topk_prob": True},
]
KOLIBRI1_1 = [
    TINY
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "mlp_only_layers": [0],
        "mlp_only_intermediate_size": 96,
        "index_topk": 5,
        "index_pool_size": 20,
        "index_compression": 4,
        "index_num_heads": 2,
        "index_num_local_tokens": 3,
        "index_num_sink_tokens": 2,
    }
]
