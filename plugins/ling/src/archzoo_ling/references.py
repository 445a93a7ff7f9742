"""Ling 3's MTP layer, which transformers does not read: a block with MLA and unbounded experts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin
from archzoo_deepseek.mtp_references import one_block


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    rest = {key: value for key, value in config.items() if "swiglu_limit" not in key}
    block: dict[str, Any] = {"layer_types": ["full_attention"], "first_k_dense_replace": 0}
    return one_block(rest, tensors, "final_layernorm", **block)
