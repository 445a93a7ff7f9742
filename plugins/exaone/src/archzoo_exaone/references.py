"""EXAONE 3 as a twin in transformers' Llama; only its late releases read this family."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_KEYS = {
    "num_layers": "num_hidden_layers",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
}
_NAMES = {
    "transformer.wte.": "model.embed_tokens.",
    "transformer.ln_f.": "model.norm.",
    "transformer.h.": "model.layers.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.attention.out_proj.": ".self_attn.o_proj.",
    ".attn.attention.": ".self_attn.",
    ".mlp.c_fc_0.": ".mlp.gate_proj.",
    ".mlp.c_fc_1.": ".mlp.up_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}


def exaone3(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    twin = {**_DEFAULTS, **config, "model_type": "llama"}
    twin |= {new: config[old] for old, new in _KEYS.items() if old in config}
    for name in "architectures", "auto_map":
        twin.pop(name, None)
    interleaved = twin.pop("rope_is_neox_style", True) is False
    size = twin.get("head_dim") or twin["hidden_size"] // twin["num_attention_heads"]
    renamed = {}
    for name, tensor in tensors.items():
        for old, new in _NAMES.items():
            name = name.replace(old, new)
        if interleaved and (".q_proj." in name or ".k_proj." in name):
            # Llama rotates the two halves of a head: its even rows go first, then its odd ones.
            tensor = tensor.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)
        renamed[name] = tensor
    return Twin(twin, renamed)
