"""transformers' known faults."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


KNOWN_FAULTS = [
    KnownFault(
        model_type,
        "its eager attention ignores use_bidirectional_attention, which its SDPA follows",
        versions=">=5",
        when=lambda c: c.get("use_bidirectional_attention"),
        mend=lambda c: {**c, "is_causal": False},
    )
    for model_type in ("gemma", "gemma2")
]
