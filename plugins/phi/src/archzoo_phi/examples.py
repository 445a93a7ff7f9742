"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

from archzoo_llama.examples import PHI3

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}

PHI = [
    TINY,
    TINY | {"qk_layernorm": True, "partial_rotary_factor": 0.4, "tie_word_embeddings": True},
]

EXPERTS = TINY | {"num_local_experts": 6, "router_jitter_noise": 0.2}
FACTORS = [1 + pair / 8 for pair in range(8)]
LONGROPE = {
    "type": "longrope",
    "original_max_position_embeddings": 24,
    "short_factor": FACTORS,
    "long_factor": FACTORS,
    "short_mscale": 1.1,
    "long_mscale": 1.3,
}
PHIMOE = [
    EXPERTS | {"sliding_window": 8},
    EXPERTS
    | {
        "attention_bias": True,
        "lm_head_bias": True,
        "max_position_embeddings": 96,
        "rope_scaling": LONGROPE,
    },
]

PHI4_MULTIMODAL = [PHI3[0], PHI3[2]]
