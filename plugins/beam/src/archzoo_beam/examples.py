"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 8,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "mlp_layer_types": ["dense", "sparse"],
}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
BEAM = [
    TINY | {"rope_parameters": {"sliding_attention": ROPE, "full_attention": None}},
    TINY
    | {
        "rope_parameters": {"sliding_attention": None, "full_attention": ROPE},
        "attention_bias": True,
        "final_logit_softcapping": 3.0,
    },
]
