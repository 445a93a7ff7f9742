"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
EXPERTS = TINY | {"num_experts": 6}
LOCAL_EXPERTS = TINY | {"num_local_experts": 6}
TIED = {"tie_word_embeddings": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}

OLMOE = [EXPERTS, EXPERTS | {"norm_topk_prob": True, "clip_qkv": 1.0, "attention_bias": True}]
MIXTRAL = [LOCAL_EXPERTS, LOCAL_EXPERTS | TIED | {"sliding_window": 8, "head_dim": 32}]

# Their dense layers and their experts differ in width, so that one key cannot pass for the other.
_QWEN = EXPERTS | {"intermediate_size": 128, "moe_intermediate_size": 96}
_QWEN2 = _QWEN | {"shared_expert_intermediate_size": 64}
QWEN2_MOE = [
    _QWEN2 | {"sliding_window": 8},
    _QWEN2 | WINDOW | {"decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
]
QWEN3_MOE = [
    _QWEN | {"head_dim": 32, "norm_topk_prob": True, "sliding_window": 8},
    _QWEN | WINDOW | {"mlp_only_layers": [1], "attention_bias": True},
]

_GRANITE = LOCAL_EXPERTS | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.75,
    "logits_scaling": 2.0,
}
GRANITEMOE = [_GRANITE | TIED, _GRANITE | {"attention_bias": True}]


def _dbrx(p_norm: float | None) -> dict[str, object]:
    return {
        "vocab_size": 97,
        "d_model": 64,
        "n_layers": 2,
        "n_heads": 4,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 100.0},
        "ffn_config": {
            "ffn_hidden_size": 96,
            "moe_num_experts": 6,
            "moe_top_k": 2,
            "moe_normalize_expert_weights": p_norm,
        },
    }


DBRX = [_dbrx(1.0), _dbrx(2.0), _dbrx(None)]

_GROK = {"embedding_multiplier_scale": 8.0, "output_multiplier_scale": 0.5}
GROK1 = [
    EXPERTS | _GROK | {"attn_output_multiplier": 0.2, "max_attn_value": 2.0},
    LOCAL_EXPERTS | _GROK | {"head_dim": 32, "tie_word_embeddings": False},
]
