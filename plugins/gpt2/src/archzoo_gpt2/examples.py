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
