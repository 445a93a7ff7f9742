"""Cohere Compass's language model: Cohere2 with half-split RoPE, set for each type of layer."""

from typing import Any, Literal

from pydantic import model_validator

from archzoo import Architecture
from archzoo.layers import Attention
from archzoo_cohere import examples
from archzoo_cohere.cohere import WEIGHTS, CohereConfig, CohereForCausalLM
from archzoo_llama.layer_rope import LayerRopeConfig


class CohereCompassTextConfig(CohereConfig, LayerRopeConfig):
    use_qk_norm: Literal[False] | None = False
    logit_scale: float = 1.0
    rope: None = None  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _null_scale_is_none(cls, raw: Any) -> Any:
        return {k: v for k, v in raw.items() if (k, v) != ("logit_scale", None)}

    def slides(self, i: int) -> bool:
        return False

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=self.rotary(i),
            window=self.window(i),
        )


class CohereCompassForCausalLM(CohereForCausalLM):
    pass


COHERE_COMPASS_TEXT = Architecture(
    entry_class=CohereCompassForCausalLM,
    config=CohereCompassTextConfig,
    weights=WEIGHTS,
    model_type="cohere_compass_text",
    examples=examples.COHERE_COMPASS_TEXT,
)
