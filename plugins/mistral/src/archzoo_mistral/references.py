"""transformers has Mistral 4's causal class, but lists it only under its multimodal wrapper."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, Mistral4Config, Mistral4ForCausalLM


def native(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """transformers' own class, once it can be found."""
    AutoModelForCausalLM.register(Mistral4Config, Mistral4ForCausalLM, exist_ok=True)
