"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
    "logit_scale": 0.75,
}
UNTIED = {"tie_word_embeddings": False, "attention_bias": True}

COHERE = [TINY, TINY | UNTIED | {"use_qk_norm": True}]
COHERE2 = [
    TINY | {"sliding_window": 8, "sliding_window_pattern": 2},
    TINY | UNTIED | {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
]

EXPERTS = TINY | {"head_dim": 16, "sliding_window": 8, "num_experts": 6}
COHERE2_MOE = [
    EXPERTS | {"sliding_window_pattern": 2, "num_shared_experts": 2},
    EXPERTS
    | UNTIED
    | {
        "first_k_dense_replace": 1,
        "prefix_dense_intermediate_size": 48,
        "expert_selection_fn": "sigmoid",
        "rms_norm_eps": 1e-6,
    },
]

_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_COMPASS = {name: value for name, value in TINY.items() if name != "rope_theta"}
COHERE_COMPASS_TEXT = [
    _COMPASS
    | {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {"sliding_attention": _MROPE, "full_attention": None},
    },
    _COMPASS | UNTIED | {"rope_parameters": {"full_attention": _MROPE}},
]
