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

OLMO = [TINY, TINY | {"clip_qkv": 1.5, "attention_bias": True}]

EXPERTS = TINY | {"num_experts": 6, "num_experts_per_tok": 3}
FLEX_OLMO = [EXPERTS, EXPERTS | {"norm_topk_prob": True, "attention_bias": True}]

_DELTA = TINY | {"linear_num_key_heads": 2, "linear_key_head_dim": 12}
OLMO_HYBRID = [
    _DELTA,
    _DELTA
    | {"layer_types": ["full_attention", "linear_attention"], "linear_allow_neg_eigval": False}
    | {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": None}},
]
