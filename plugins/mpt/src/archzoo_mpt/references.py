"""transformers' MPT, given the `alibi_bias_max` that it reads and never passes on."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def mpt(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin | None:
    if (stated := (config.get("attn_config") or {}).get("alibi_bias_max", 8)) == 8:
        return None

    def prepare(model: Any, tokens: int, prompt_length: int) -> None:
        body = model.transformer
        build = type(body).build_mpt_alibi_tensor
        body.build_mpt_alibi_tensor = partial(build, body, alibi_bias_max=stated)

    return Twin(config, tensors, prepare)
