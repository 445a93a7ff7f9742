"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
DENSE = {"intermediate_size": 128}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 64,
}
DELTA_FIRST = {"full_attention_interval": 2}
DELTA_LAST = {"layer_types": ["full_attention", "linear_attention"]}
OPTIONS = {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 3}
ROPE = {"rope_theta": 100.0}
MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    }
}

_SOME_DENSE = DENSE | {"mlp_only_layers": [0], "norm_topk_prob": False}
QWEN3_NEXT = [
    TINY | EXPERTS | ROPE | DELTA_FIRST,
    TINY | EXPERTS | ROPE | DELTA_LAST | OPTIONS | _SOME_DENSE,
]
QWEN3_5 = [TINY | DENSE | MROPE | DELTA_FIRST, TINY | DENSE | ROPE | DELTA_LAST | OPTIONS]
QWEN3_5_MOE = [TINY | EXPERTS | MROPE | DELTA_FIRST]
