"""Hy4's MTP layer, which transformers does not read. It has one stream and plain residual adds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from archzoo_conformance import Twin
from archzoo_deepseek.mtp_references import one_block

_SATURATED = 40.0


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """The twin's hyper-connections have gates of one."""
    keys: dict[str, Any] = {"hc_mult": 1, "hc_eps": 0.0, "hc_magnitude": 1.0}
    keys |= {"layer_types": None, "indexer_types": ["full"]}
    twin = one_block(config, tensors, "final_layernorm", "model.mtp_layers.0.", **keys)
    gates = {"model.layers.0.attn_hc.": 2, "model.layers.0.ffn_hc.": 2, "model.hc_head.hc_": 1}
    ones = {}
    for name, count in gates.items():
        ones[name + "fn"] = torch.zeros(count, config["hidden_size"])
        ones[name + "base"], ones[name + "scale"] = (
            torch.full((count,), _SATURATED),
            torch.ones(count),
        )
    own, at = {**twin.tensors, **ones}, "model.layers.0.mlp.experts."
    if at + "down_proj" not in own:  # transformers reads this family's experts only as stacks
        experts = range(sum(n.startswith(at) and n.endswith("down_proj.weight") for n in own))
        gate, up, own[at + "down_proj"] = (
            torch.stack([own.pop(f"{at}{e}.{part}_proj.weight") for e in experts])
            for part in ("gate", "up", "down")
        )
        own[at + "gate_up_proj"] = torch.cat([gate, up], 1)
    return Twin(twin.config, own)
