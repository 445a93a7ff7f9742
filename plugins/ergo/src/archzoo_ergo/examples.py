"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "first_dense_intermediate_size": 96,
    "moe_intermediate_size": 32,
    "shared_intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 8,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
ERGO = [
    TINY | {"global_attention_every_n_layers": 2, "global_attention_scale": 1.5},
    TINY | {"mlp_layer_types": ["sparse", "dense"]},
]
