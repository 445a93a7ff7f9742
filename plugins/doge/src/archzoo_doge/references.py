"""Where transformers has no one answer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault

_LONGEST = 256
"""Of the check's sequences."""


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


def _drops_keys(config: Mapping[str, Any]) -> bool:
    return bool(config.get("keep_window_size", 2048) < (config.get("sliding_window") or _LONGEST))


KNOWN_FAULTS = [
    KnownFault(
        "doge",
        "a repeated token's keys tie in block 0, and which of them it keeps is undefined",
        when=_drops_keys,
    )
]
