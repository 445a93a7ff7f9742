"""CWM: Llama with a sliding window on three layers in four."""

from typing import Any

from pydantic import model_validator

from archzoo import Architecture
from archzoo.layers import RopeSpec
from archzoo_cwm import examples
from archzoo_llama.llama import WEIGHTS, LlamaForCausalLM
from archzoo_llama.mistral import MistralConfig

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 1e6,
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


class CwmConfig(MistralConfig):
    vocab_size: int = 128256
    hidden_size: int = 6144
    intermediate_size: int = 21504
    num_hidden_layers: int = 64
    num_attention_heads: int = 48
    num_key_value_heads: int = 8
    head_dim: int = 128
    sliding_window: int = 8192
    mlp_bias: bool = False  # type: ignore[assignment]
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=1e6)

    @model_validator(mode="before")
    @classmethod
    def _scaled_unless_stated(cls, raw: Any) -> Any:
        """With no RoPE table there is Llama 3's scaling, whatever `rope_theta` is."""
        stated = raw.get("rope_parameters") is not None or raw.get("rope_scaling")
        return raw if stated else raw | {"rope_parameters": _LLAMA3}

    def slides(self, i: int) -> bool:
        return i % 4 != 0


class CwmForCausalLM(LlamaForCausalLM):
    pass


CWM = Architecture(
    entry_class=CwmForCausalLM,
    config=CwmConfig,
    weights=WEIGHTS,
    model_type="cwm",
    examples=examples.CWM,
)
