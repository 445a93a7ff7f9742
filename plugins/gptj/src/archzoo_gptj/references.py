"""transformers' CodeGen, given the eight groups of CodeGen2-1B's and CodeGen2-3.7B's own code."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from archzoo_conformance import Twin


def codegen(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Twin | None:
    return Twin(config, tensors, _eight_groups) if config.get("head_dim") in (128, 256) else None


def _eight_groups(model: Any, tokens: int, prompt_length: int) -> None:
    for block in model.transformer.h:
        block.attn.mp_num = 8
