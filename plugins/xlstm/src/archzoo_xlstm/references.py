"""transformers' own class, with its known fault, and with fused projections taken apart."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import KnownFault, Twin

_HALVES = {
    "ifgate_preact": ("igate_preact", "fgate_preact"),
    "proj_up_gate_z": ("proj_up_gate", "proj_up"),
}


def unfused(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin | None:
    """transformers fails as it initialises a model with fused projections."""
    if config.get("weight_mode") != "fused":
        return None
    keys = int(config.get("hidden_size", 4096) * config.get("qk_dim_factor", 0.5))
    apart: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        module = name.split(".")[-2]
        if module == "qkv_opreact":
            pieces = *tensor[: 2 * keys].chunk(2), *tensor[2 * keys :].chunk(2)
            parts = dict(zip(("q", "k", "v", "ogate_preact"), pieces, strict=True))
        else:
            names = _HALVES.get(module, (module,))
            parts = dict(zip(names, tensor.chunk(len(names)), strict=True))
        apart |= {name.replace(module, part): piece for part, piece in parts.items()}
    return Twin({**config, "weight_mode": "single"}, apart)


KNOWN_FAULTS = [
    KnownFault(
        "xlstm",
        "without a cache, it rounds its states to bfloat16 every max_inference_chunksize tokens",
        when=lambda config: config.get("max_inference_chunksize", 16384) != 16384,
        mend=lambda config: {**config, "max_inference_chunksize": 16384},
    )
]
