"""Tiny configs for conformance. Their constants are small enough to matter within 48 tokens."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
OLD_SPELLING = {key: TINY[key] for key in TINY if key != "rope_parameters"} | {
    "rope_theta": 100,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "original_max_position_embeddings": 16,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
}

APERTUS = [TINY | {"attention_bias": True, "tie_word_embeddings": True}, OLD_SPELLING]

APERTUS1P5_TEXT = [TINY | {"output_vocab_size": 80}, OLD_SPELLING]
