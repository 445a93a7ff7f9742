"""Granite with sliding windows, attention sinks, and a RoPE base for each layer."""

from pydantic import NonNegativeFloat

from archzoo import Architecture, ByLayer, WeightMap, WindowedConfig
from archzoo.layers import Attention, Rotary, Scoring
from archzoo_granite import examples
from archzoo_llama import llama
from archzoo_llama.granite import GraniteConfig, GraniteForCausalLM


class SwaConfig(GraniteConfig, WindowedConfig):
    sliding_window: int | None = 128
    layer_rope_theta: ByLayer[NonNegativeFloat] = None
    """A base of 0 means no RoPE."""

    def slides(self, i: int) -> bool:
        return i % 4 != 0

    def attention(self, i: int) -> Attention:
        theta = self.rope.theta if self.layer_rope_theta is None else self.layer_rope_theta[i]
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope.model_copy(update={"theta": theta})) if theta else None,
            window=self.window(i),
            scoring=Scoring(scale=self.attention_multiplier),
            sinks=True,
        )


class GraniteSWAConfig(SwaConfig):
    vocab_size: int = 100352
    hidden_size: int = 2560
    intermediate_size: int = 8192
    num_hidden_layers: int = 24
    num_attention_heads: int = 20
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True


class GraniteSWAForCausalLM(GraniteForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**llama.WEIGHTS.block, "attn.sinks": "self_attn.sinks"},
)

GRANITE_SWA = Architecture(
    entry_class=GraniteSWAForCausalLM,
    config=GraniteSWAConfig,
    weights=WEIGHTS,
    model_type="granite_swa",
    examples=examples.GRANITE_SWA,
)
