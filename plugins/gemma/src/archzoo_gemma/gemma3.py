"""Gemma 3's language model: Gemma 2 with QK-norm, and RoPE settings per layer type."""

from typing import Annotated, Self

from pydantic import PositiveInt, model_validator

from archzoo import Architecture, key
from archzoo.layers import Attention, RMSNorm, RopeKeys, RopeSpec, Rotary, Scoring
from archzoo_gemma import examples
from archzoo_gemma.gemma2 import WEIGHTS, Gemma2Config, Gemma2ForCausalLM

FULL = RopeKeys(layer_type="full_attention")
SLIDING = RopeKeys(layer_type="sliding_attention", theta="rope_local_base_freq", scaling=None)


class Gemma3Config(Gemma2Config):
    section = "text_config"

    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    sliding_window: int = 4096
    sliding_window_pattern: PositiveInt = key(
        6, "sliding_window_pattern", "_sliding_window_pattern"
    )
    attn_logit_softcapping: None = None  # transformers would store a cap and never apply it
    final_logit_softcapping: float | None = None
    rope: Annotated[RopeSpec, FULL] = RopeSpec(theta=1_000_000)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec()

    def slides(self, i: int) -> bool:
        return (i + 1) % self.sliding_window_pattern != 0

    def attention(self, i: int) -> Attention:
        window = self.window(i)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps, offset=1),
            rotary=Rotary(self.sliding_rope if window else self.rope),
            window=window,
            scoring=Scoring(scale=self.query_pre_attn_scalar**-0.5),
        )

    @model_validator(mode="after")
    def _no_cap_in_the_wrapper(self) -> Self:
        if self.model_type == "gemma3":  # the multimodal class never caps its logits
            self.final_logit_softcapping = None
        return self


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    pass


GEMMA3 = Architecture(
    entry_class=Gemma3ForCausalLM,
    config=Gemma3Config,
    weights=WEIGHTS,
    model_type="gemma3_text",
    model_types=["gemma3"],
    class_names=["Gemma3ForConditionalGeneration"],
    examples=examples.GEMMA3,
)
