"""OLMo-3: OLMo-2 with a sliding window on three layers in four. RoPE scaling is for the others."""

from typing import Annotated

from archzoo import Architecture, WindowedConfig
from archzoo.layers import Attention, RMSNorm, RopeKeys, RopeSpec, Rotary
from archzoo_olmo2 import examples
from archzoo_olmo2.olmo2 import WEIGHTS, Olmo2Config, Olmo2ForCausalLM

FULL = RopeKeys(layer_type="full_attention")
SLIDING = RopeKeys(layer_type="sliding_attention", scaling=None)


class Olmo3Config(Olmo2Config, WindowedConfig):
    sliding_window: int = 4096
    rope: Annotated[RopeSpec, FULL] = RopeSpec(theta=500_000)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(theta=500_000)

    def slides(self, i: int) -> bool:
        return (i + 1) % 4 != 0

    def attention(self, i: int) -> Attention:
        window = self.window(i)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.over_all_heads(self.rms_norm_eps),
            rotary=Rotary(self.sliding_rope if window else self.rope),
            window=window,
        )


class Olmo3ForCausalLM(Olmo2ForCausalLM):
    pass


OLMO3 = Architecture(
    entry_class=Olmo3ForCausalLM,
    config=Olmo3Config,
    weights=WEIGHTS,
    model_type="olmo3",
    examples=examples.OLMO3,
    reference="archzoo_olmo2.references:olmo3",
)
