"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
THREE = TINY | {"num_layers": 2, "activation_function": "silu", "layer_norm_epsilon": 1e-4}
FOUR = TINY | {"num_hidden_layers": 2, "rope_theta": 100.0}
LLAMA3 = {
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
}
ALL_FULL = {"sliding_window": None, "layer_types": ["full_attention", "full_attention"]}

EXAONE3 = [
    THREE | {"rope_theta": 100.0},
    THREE | LLAMA3 | {"head_dim": 32, "tie_word_embeddings": True},
]
EXAONE4 = [
    FOUR | {"sliding_window": 8, "sliding_window_pattern": 2},
    FOUR | ALL_FULL | {"head_dim": 32, "tie_word_embeddings": True},
]

EXPERTS = FOUR | {
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
}
EXAONE_MOE = [
    EXPERTS | {"sliding_window_pattern": 2},
    EXPERTS
    | {"mlp_layer_types": ["sparse", "dense"], "n_group": 3, "topk_group": 2, "head_dim": 32},
]
