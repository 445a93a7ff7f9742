"""MiMo-V2-Flash's MTP layer, which transformers does not read: a dense block with a window."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin
from archzoo_deepseek.mtp_references import one_block


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    more = {"pre_mlp_layernorm.": "model.layers.0.post_attention_layernorm."}
    block = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]}
    return one_block(config, tensors, "final_layernorm", "model.mtp.layers.0.", more, **block)
