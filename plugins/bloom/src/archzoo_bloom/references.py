"""transformers' known faults."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


KNOWN_FAULTS = [
    KnownFault(
        "bloom",
        "with slow_but_exact and pretraining_tp, it drops the output projections' biases",
        versions=">=5",
        when=lambda c: c.get("slow_but_exact"),
        mend=lambda c: {**c, "slow_but_exact": False},
    )
]
