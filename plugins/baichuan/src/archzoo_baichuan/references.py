"""Baichuan as a twin in transformers' Llama. ALiBi is passed as a mask, with RoPE disabled."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from archzoo_conformance import Twin

_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling", "rope_parameters"),
)


def baichuan(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    twin = {name: config[name] for name in _SHARED_KEYS if name in config}
    twin["model_type"] = "llama"
    twin["max_position_embeddings"] = config.get("max_position_embeddings", 4096)
    found = dict(tensors)
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}.self_attn"
        for part, rows in zip("qkv", found.pop(f"{layer}.W_pack.weight").chunk(3), strict=True):
            found[f"{layer}.{part}_proj.weight"] = rows
    if config.get("norm_head", "z_loss_weight" in config or config["vocab_size"] >= 125696):
        head = tensors["lm_head.weight"].float()
        found["lm_head.weight"] = head / head.square().sum(1, keepdim=True).sqrt()
    by_size = {4096: "ROPE", 5120: "ALIBI"}.get(config["hidden_size"])
    by_keys = "ROPE" if "max_position_embeddings" in config else "ALIBI"
    has_alibi = (config.get("position_embedding") or by_size or by_keys) == "ALIBI"
    if has_alibi:  # a RoPE scaling would still multiply queries and keys at position 0
        return Twin({k: v for k, v in twin.items() if not k.startswith("rope_")}, found, _alibi)
    return Twin(twin, found)


def _alibi(model: Any, tokens: int, prompt_length: int) -> dict[str, Tensor]:
    heads = model.config.num_attention_heads
    n = 2 ** math.floor(math.log2(heads))
    rates = [2 ** (-8 * h / n) for h in range(1, n + 1)]
    rates += [2 ** (-4 * (2 * t - 1) / n) for t in range(1, heads - n + 1)]
    ahead = torch.arange(tokens) - torch.arange(tokens)[:, None]
    bias = (torch.tensor(rates)[:, None, None] * ahead).masked_fill(ahead > 0, -torch.inf)
    return {
        "position_ids": torch.zeros(1, tokens, dtype=torch.long, device=model.device),
        "attention_mask": bias[None].to(model.device, model.dtype),
    }
