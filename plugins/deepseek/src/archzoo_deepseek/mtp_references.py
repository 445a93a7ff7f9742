"""MTP layers that transformers does not read, each as a model of one block of its family."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def one_block(
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    norm: str,
    layer: str | None = None,
    more: Mapping[str, str] | None = None,
    **changes: Any,
) -> Twin:
    """`layer` is its tensors' prefix, `norm` its last norm, and `more` renames others of them."""
    layer = layer or f"model.layers.{config['num_hidden_layers']}."
    own = {
        "enorm.": "enorm.",
        "hnorm.": "hnorm.",
        "eh_proj.": "eh_proj.",
        f"{norm}.": "model.norm.",
    }
    own |= {**(more or {}), "": "model.layers.0."}
    names = {layer + old: new for old, new in own.items()}
    names |= {name: name for name in ("model.embed_tokens.", "model.word_embeddings.", "lm_head.")}
    keys = {**config, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"], **changes}
    return Twin.renaming(keys, tensors, names)


def shared_head(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    return one_block(config, tensors, "shared_head.norm")


def final_layernorm(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    return one_block(config, tensors, "final_layernorm")


def indexed(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """The block has an indexer of its own."""
    return one_block(config, tensors, "shared_head.norm", layer_types=None, indexer_types=["full"])


def deepseek_v4(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """The block has only the window, and routes by score."""
    names = {f"mtp.0.{name}.": f"{name}." for name in ("enorm", "hnorm", "e_proj", "h_proj")}
    names |= {"mtp.0.norm.": "model.norm.", "mtp.0.hc_head_": "model.hc_head.hc_"}
    names |= {"mtp.0.": "model.layers.0."}
    names |= {name: name for name in ("model.embed_tokens.", "head.")}
    block = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    return Twin.renaming({**config, "num_hidden_layers": 1, **block}, tensors, names)
