"""transformers' known faults, and Phi-4-multimodal's twin."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault, Twin


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


def phi3(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin:
    """transformers' own class cannot be built without its towers."""
    defaults = {"vocab_size": 200064, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    return Twin({**defaults, **config, "model_type": "phi3"}, tensors)


def _has_long_factors(config: Mapping[str, Any]) -> bool:
    table = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return bool(table.get("long_factor") != table.get("short_factor"))


KNOWN_FAULTS = [
    KnownFault(
        "phimoe",
        "it keeps LongRoPE's short_factor past the original length",
        versions=">=5",
        when=_has_long_factors,
    )
]
