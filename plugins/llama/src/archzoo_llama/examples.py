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
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
LINEAR = {"rope_scaling": {"type": "linear", "factor": 4.0}}
DYNAMIC = {"max_position_embeddings": 24, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
LLAMA3 = {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
}


def _longrope(kind: str, pairs: int) -> dict[str, object]:
    return {
        "max_position_embeddings": 96,
        "original_max_position_embeddings": 24,
        "rope_scaling": {
            "type": kind,
            "short_factor": [1 + pair / 8 for pair in range(pairs)],
            "long_factor": [2.0 + pair for pair in range(pairs)],
        },
    }


LLAMA = [
    TINY,
    TINY | LLAMA3 | TIED | {"head_dim": 32},
    TINY | DYNAMIC | BIASED,
    TINY | LINEAR,
]
MISTRAL = [
    TINY | {"sliding_window": 8},
    TINY | {"sliding_window": None, "head_dim": 32},
]
PHI3 = [
    TINY | {"sliding_window": 8},
    TINY | _longrope("su", pairs=8),
    TINY | _longrope("longrope", pairs=6) | TIED | {"partial_rotary_factor": 0.75},
]
INTERNLM3 = [
    TINY | DYNAMIC | {"head_dim": 16},
    TINY | {"head_dim": 32, "qkv_bias": True, "bias": True},
]
IQUESTCODER = [
    TINY | {"head_dim": 32, "clip_qkv": None, "use_sliding_window": False},
    TINY | BIASED | TIED | {"head_dim": 16},
]
INTERNLM2 = [
    TINY | DYNAMIC | {"bias": False},
    TINY | LINEAR | TIED | {"bias": True},
]
SMOLLM3 = [
    TINY | {"no_rope_layers": [0, 1], "sliding_window": 8},
    TINY | BIASED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
]
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.75,
    "logits_scaling": 2.0,
}
GRANITE = [TINY | _MULTIPLIERS | TIED, TINY | _MULTIPLIERS | BIASED]

_CHUNKED = TINY | {
    "intermediate_size": 48,
    "intermediate_size_mlp": 96,
    "head_dim": 16,
    "num_local_experts": 4,
    "attention_chunk_size": 12,
    "floor_scale": 8,
    "max_position_embeddings": 512,
}
LLAMA4_TEXT = [
    _CHUNKED | {"no_rope_layer_interval": 2},
    _CHUNKED
    | {
        "no_rope_layers": [0, 1],
        "interleave_moe_layer_step": 2,
        "use_qk_norm": False,
        "attention_bias": True,
    },
]
