"""The MTP layer, which transformers does not read, as a model of its blocks."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    letters = {"*": "attention", "E": "moe", "-": "mlp"}
    pattern = config.get("mtp_hybrid_override_pattern", "*E")
    kinds = config.get("mtp_layers_block_type") or [letters[letter] for letter in pattern]
    names = {f"mtp.layers.0.{name}.": f"{name}." for name in ("enorm", "hnorm", "eh_proj")}
    names[f"mtp.layers.{len(kinds) - 1}.final_layernorm."] = "backbone.norm_f."
    names["mtp.layers."] = "backbone.layers."
    names |= {name: name for name in ("backbone.embedding", "lm_head.")}
    rest = {key: value for key, value in config.items() if key != "hybrid_override_pattern"}
    return Twin.renaming(rest | {"layers_block_type": kinds}, tensors, names)
