"""MiniMax-M3's MTP layer, which transformers does not read; and its MiniMax, with the decays."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import MiniMaxConfig
from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention

from archzoo_conformance import KnownFault, Twin, Unsupported
from archzoo_deepseek.mtp_references import one_block


def mtp(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """A block with an indexer and experts."""
    rest = {key: value for key, value in config.items() if key != "moe_layer_freq"}
    more, indexed = {"transformer_layer.": "model.layers.0."}, ["indexed_attention"]
    return one_block(
        rest, tensors, "final_layernorm", "model.mtp.layers.0.", more, layer_types=indexed
    )


def with_decays(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """transformers' own class. It stores its constant decays, and random ones would not do."""
    try:
        parsed: Any = MiniMaxConfig(**deepcopy(dict(config)))
    except Exception as error:
        raise Unsupported(f"transformers refuses it: {error}") from error
    parsed.head_dim = parsed.hidden_size = 1  # the decays do not depend on them
    decays = {
        f"model.layers.{i}.self_attn.{name}": value
        for i, kind in enumerate(parsed.layer_types or ())
        if kind == "linear_attention"
        for name, value in MiniMaxLightningAttention(parsed, i).named_buffers()
    }
    stepwise = parsed.rope_parameters["rope_type"] in ("dynamic", "longrope")
    return Twin(config, {**tensors, **decays}, None if stepwise else _round_decays)


def _round_decays(model: Any, tokens: int, prompt_length: int) -> None:
    """To the dtype of the run, as they are in a model that was loaded in it."""
    for layer in model.model.layers:
        for name, value in list(layer.self_attn.named_buffers()):
            setattr(layer.self_attn, name, value.to(model.dtype))


def _rotates_a_part(config: Mapping[str, Any]) -> bool:
    heads, hidden = config.get("num_attention_heads", 32), config.get("hidden_size", 4096)
    return config.get("rotary_dim") not in (None, config.get("head_dim") or hidden // heads)


KNOWN_FAULTS = [KnownFault("minimax", "it ignores rotary_dim", when=_rotates_a_part)]
