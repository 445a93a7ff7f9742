"""transformers' known faults."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


KNOWN_FAULTS = [
    KnownFault(
        "cohere2_moe",
        "it ignores rope_scaling beside rope_parameters",
        versions=">=5",
        when=lambda c: c.get("rope_scaling") and c.get("rope_parameters"),
        mend=lambda c: {**c, "rope_parameters": c["rope_scaling"], "rope_scaling": None},
    )
]
