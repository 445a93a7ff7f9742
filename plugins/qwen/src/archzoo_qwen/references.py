"""The first QWen as a twin in transformers' Llama."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from archzoo_conformance import Twin

_EARLY_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "ffn_hidden_size": "intermediate_size",
}


def qwen(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    c = {**config, **{new: config[old] for old, new in _EARLY_NAMES.items() if old in config}}
    size, trained = c.get("kv_channels", 128), c.get("seq_length", 8192)
    width = int(size * c.get("rotary_pct", 1.0))

    def prepare(model: Any, tokens: int, prompt_length: int) -> None:
        base = c.get("rotary_emb_base", 10000)
        if c.get("use_dynamic_ntk", True):
            alpha = max(1, 2 ** math.ceil(math.log2(prompt_length / trained) + 1) - 1)
            base *= alpha ** (width / (width - 2))
        # A pair with frequency zero does not rotate, which makes Llama's RoPE partial.
        inv_freq = [base ** (-2 * pair / width) for pair in range(width // 2)]
        model.model.rotary_emb.inv_freq = torch.tensor(inv_freq + [0.0] * ((size - width) // 2))
        for layer in model.model.layers:
            if c.get("use_logn_attn", True) and not layer.self_attn.q_proj._forward_hooks:
                layer.self_attn.q_proj.register_forward_hook(logn)

    def logn(module: object, inputs: object, queries: Tensor) -> Tensor:
        factors = [max(1, math.log(place + 1, trained)) for place in range(queries.shape[1])]
        return queries * queries.new_tensor(factors)[:, None]

    twin = {
        "model_type": "llama",
        "vocab_size": c["vocab_size"],
        "hidden_size": c["hidden_size"],
        "intermediate_size": c["intermediate_size"] // 2,
        "num_hidden_layers": c["num_hidden_layers"],
        "num_attention_heads": c["num_attention_heads"],
        "head_dim": size,
        "attention_bias": True,
        "mlp_bias": not c.get("no_bias", True),
        "rms_norm_eps": c.get("layer_norm_epsilon", 1e-6),
        "tie_word_embeddings": c.get("tie_word_embeddings", False),
    }
    return Twin(twin, _llama_tensors(twin, tensors, width), prepare)


def _llama_tensors(
    twin: Mapping[str, Any], tensors: Mapping[str, Tensor], width: int
) -> dict[str, Tensor]:
    size = twin["head_dim"]
    # Llama pairs dimension d with d + size / 2, so each half starts with its rotated dimensions.
    rotated, rest = torch.arange(width).view(2, -1), torch.arange(width, size).view(2, -1)
    order = torch.cat([rotated, rest], 1).flatten()
    found = {
        "model.embed_tokens.weight": tensors["transformer.wte.weight"],
        "model.norm.weight": tensors["transformer.ln_f.weight"],
    }
    if not twin["tie_word_embeddings"]:
        found["lm_head.weight"] = tensors["lm_head.weight"]
    linears = {
        "self_attn.o_proj": "attn.c_proj",
        "mlp.gate_proj": "mlp.w2",
        "mlp.up_proj": "mlp.w1",
        "mlp.down_proj": "mlp.c_proj",
    }
    for i in range(twin["num_hidden_layers"]):
        new, old = f"model.layers.{i}", f"transformer.h.{i}"
        found[f"{new}.input_layernorm.weight"] = tensors[f"{old}.ln_1.weight"]
        found[f"{new}.post_attention_layernorm.weight"] = tensors[f"{old}.ln_2.weight"]
        for kind in "weight", "bias":
            q, k, v = tensors[f"{old}.attn.c_attn.{kind}"].chunk(3)
            if width < size:
                q, k = (x.unflatten(0, (-1, size))[:, order].flatten(0, 1) for x in (q, k))
            for part, rows in ("q", q), ("k", k), ("v", v):
                found[f"{new}.self_attn.{part}_proj.{kind}"] = rows
        found[f"{new}.self_attn.o_proj.bias"] = torch.zeros(twin["hidden_size"])
        for ours, theirs in linears.items():
            for kind in ("weight", "bias") if twin["mlp_bias"] else ("weight",):
                found[f"{new}.{ours}.{kind}"] = tensors[f"{old}.{theirs}.{kind}"]
    return found
