"""Twins in transformers' Llama, for families that it has no class for, or only in late releases."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from archzoo_conformance import Twin

Raw = Mapping[str, Any]
Tensors = Mapping[str, Tensor]


def iquestcoder(config: Raw, tensors: Tensors) -> Twin:
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    return Twin(_as_llama({**defaults, **config}), tensors)


def internlm3(config: Raw, tensors: Tensors) -> Twin:
    """Llama has one switch for the biases of q, k, v and o: those that are off become zeros."""
    defaults = {
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
    }
    qkv_bias = config.get("qkv_bias", config.get("attention_bias", False))
    bias = config.get("bias", config.get("mlp_bias", False))
    twin = dict(tensors)
    for i in range(config["num_hidden_layers"]):
        for part, biased in ("q", qkv_bias), ("k", qkv_bias), ("v", qkv_bias), ("o", bias):
            name = f"model.layers.{i}.self_attn.{part}_proj"
            if not biased:
                twin[f"{name}.bias"] = torch.zeros_like(tensors[f"{name}.weight"][:, 0])
    return Twin(_as_llama({**defaults, **config, "attention_bias": True, "mlp_bias": bias}), twin)


def internlm2(config: Raw, tensors: Tensors) -> Twin:
    heads, biased = config["num_attention_heads"], config.get("bias", True)
    groups, size = config.get("num_key_value_heads") or heads, config["hidden_size"] // heads
    twin = {
        "model.embed_tokens.weight": tensors["model.tok_embeddings.weight"],
        "model.norm.weight": tensors["model.norm.weight"],
    }
    if not config.get("tie_word_embeddings", False):
        twin["lm_head.weight"] = tensors["output.weight"]
    renamed = {
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        for new, old in renamed.items():
            twin[f"{layer}.{new}.weight"] = tensors[f"{layer}.{old}.weight"]
        for kind in ("weight", "bias") if biased else ("weight",):
            # A group holds its query heads, then its key head, then its value head.
            packed = tensors[f"{layer}.attention.wqkv.{kind}"].unflatten(0, (groups, -1, size))
            twin[f"{layer}.self_attn.q_proj.{kind}"] = packed[:, :-2].flatten(0, 2)
            twin[f"{layer}.self_attn.k_proj.{kind}"] = packed[:, -2].flatten(0, 1)
            twin[f"{layer}.self_attn.v_proj.{kind}"] = packed[:, -1].flatten(0, 1)
            twin[f"{layer}.self_attn.o_proj.{kind}"] = tensors[f"{layer}.attention.wo.{kind}"]
    return Twin(_as_llama({**config, "attention_bias": biased}), twin)


def _as_llama(config: Raw) -> dict[str, Any]:
    own = ("architectures", "auto_map", "attn_implementation")
    return {name: value for name, value in config.items() if name not in own} | {
        "model_type": "llama"
    }
