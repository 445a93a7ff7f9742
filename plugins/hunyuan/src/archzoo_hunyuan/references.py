"""Hy3's MTP layer, which transformers does not read, as a model of one block."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    layer = f"model.layers.{config['num_hidden_layers']}."
    names = {f"{layer}{name}.": f"{name}." for name in ("enorm", "hnorm", "eh_proj")}
    names |= {f"{layer}final_layernorm.": "model.norm.", layer: "model.layers.0."}
    names |= {name: name for name in ("model.embed_tokens.", "lm_head.")}
    one_block = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
    return Twin.renaming({**config, **one_block}, tensors, names)
