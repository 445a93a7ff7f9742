"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

SIZES: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "rope_theta": 100.0,
}
FALCON = [
    SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2},
    SIZES,
    SIZES
    | {"multi_query": False, "parallel_attn": False, "bias": True, "tie_word_embeddings": False},
    SIZES | {"alibi": True, "multi_query": False, "hidden_size": 192, "num_attention_heads": 12},
]

HYBRID = SIZES | {
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "mamba_d_ssm": 64,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "mamba_norm_before_gate": False,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "lm_head_multiplier": 0.5,
    "key_multiplier": 0.75,
    "attention_in_multiplier": 1.25,
    "attention_out_multiplier": 0.6,
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.7,
    "ssm_multipliers": [0.7, 0.8, 0.5, 0.6, 0.9],
    "mlp_multipliers": [0.8, 0.6],
}
FALCON_H1 = [HYBRID | MULTIPLIERS, HYBRID | {"mamba_rms_norm": True, "mamba_n_groups": 2}]

STATES: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "time_step_rank": 16,
}
FALCON_MAMBA = [STATES, STATES | {"use_bias": True, "tie_word_embeddings": False}]
