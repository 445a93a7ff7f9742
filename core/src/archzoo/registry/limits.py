"""Bounds on a config's counts and sizes, so that an absurd one is refused before it is built."""

import re
from collections.abc import Mapping
from typing import Any

from archzoo.errors import Unsupported

MAX_LAYERS, MAX_HEADS, MAX_WIDTH, MAX_SIZE, MAX_EXPERT_BLOCKS = 2**12, 2**16, 2**20, 2**24, 2**19
_LAYERS = r"(n|num)_(hidden_)?(layer|block)s?"
_EXPERTS = r"(n|num)_(\w+_)?experts"
_LIMITS = {
    _LAYERS: MAX_LAYERS,
    rf"{_EXPERTS}|\w*heads?(_dim)?|kv_channels": MAX_HEADS,
    r"hidden_size|n_embd|d_model|\w+_dim": MAX_WIDTH,
    r"\w+_size|n_inner": MAX_SIZE,
    r".*": 2**63 - 1,
}


def check_limits(fields: Mapping[str, Any]) -> None:
    """Families name their fields freely, so this goes by the names in common use."""
    counts = {name: value for name, value in fields.items() if type(value) is int}
    for name, value in counts.items():
        limit = next(limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
        if abs(value) > limit:
            raise Unsupported(f"{name}={value!r:.30} is past the limit of {limit:,}")
    layers, experts = (
        max((value for name, value in counts.items() if re.fullmatch(pattern, name)), default=1)
        for pattern in (_LAYERS, _EXPERTS)
    )
    if layers * experts > MAX_EXPERT_BLOCKS:
        raise Unsupported(
            f"{layers} layers of {experts} experts are past the limit of {MAX_EXPERT_BLOCKS:,}"
        )
