"""The MTP layer, which transformers does not read, as a model of one block."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    names = {
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.fc.": "eh_proj.",
        "mtp.layers.0.": "model.layers.0.",
        "mtp.norm.": "model.norm.",
        "model.embed_tokens.": "model.embed_tokens.",
        "lm_head.": "lm_head.",
    }
    one_block = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return Twin.renaming({**config, **one_block}, tensors, names)
