"""Where transformers' OLMo-3 is wrong."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault


def olmo3(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, with `KNOWN_FAULTS`."""


def _by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    scaling = dict(config.get("rope_scaling") or {})
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    rest = {k: v for k, v in config.items() if k not in ("rope_theta", "rope_scaling")}
    tables = {"sliding_attention": plain, "full_attention": plain | scaling}
    return rest | {"rope_parameters": tables}


KNOWN_FAULTS = [
    KnownFault(
        "olmo3",
        "it gives a top-level rope_theta to the full layers only",
        versions=">=5",
        when=lambda c: "rope_theta" in c and "rope_parameters" not in c,
        mend=_by_layer_type,
    )
]
