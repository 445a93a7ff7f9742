"""Tiny configs for conformance: the flat layout, and that of the `speculators` package."""

BLOCK: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
}

EAGLE3 = [
    BLOCK | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 61},
    {
        "architectures": ["Eagle3Speculator"],
        "transformer_layer_config": BLOCK | {"model_type": "qwen3", "head_dim": 32},
        "eagle_aux_hidden_state_layer_ids": [1, 5, 12],
        "norm_before_residual": True,
    },
]
