"""MiniMax-M3's MTP layer, which transformers does not read: a block with an indexer and experts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin
from archzoo_deepseek.mtp_references import one_block


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    rest = {key: value for key, value in config.items() if key != "moe_layer_freq"}
    more, indexed = {"transformer_layer.": "model.layers.0."}, ["indexed_attention"]
    return one_block(
        rest, tensors, "final_layernorm", "model.mtp.layers.0.", more, layer_types=indexed
    )
