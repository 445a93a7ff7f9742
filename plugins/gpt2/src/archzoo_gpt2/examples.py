"""Tiny configs for conformance."""

TINY: dict[str, object] = {
    "vocab_size": 97,
    "n_embd": 64,
    "n_inner": 96,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
}
UNTIED = {"tie_word_embeddings": False}

GPT2 = [TINY, TINY | UNTIED | {"scale_attn_by_inverse_layer_idx": True}]
GPT_BIGCODE = [TINY, TINY | UNTIED | {"multi_query": False, "activation_function": "gelu"}]

NEO: dict[str, object] = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_layers": 2,
    "num_heads": 8,
    "max_position_embeddings": 256,
    "window_size": 8,
    "attention_types": [[["global", "local"], 1]],
}
GPT_NEO = [NEO, NEO | UNTIED | {"intermediate_size": 96, "attention_types": [[["local"], 2]]}]

FIRST = {name: value for name, value in TINY.items() if name != "n_inner"}
OPENAI_GPT = [FIRST | UNTIED, FIRST | {"afn": "relu"}]
