"""OLMo Hybrid: OLMo-2's blocks, between pre-norm blocks with a gated delta rule."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, ByLayer, CausalLM, Module, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, Head, Heads, RMSNorm, Rotary
from archzoo_olmo import examples
from archzoo_olmo.delta import DeltaNet, delta_weights
from archzoo_olmo2 import olmo2


class OlmoHybridConfig(olmo2.Olmo2Config):
    vocab_size: int = 100352
    hidden_size: int = 3840
    num_attention_heads: PositiveInt = 30
    max_position_embeddings: int = 65536
    rms_norm_eps: float = 1e-6
    layer_types: ByLayer[Literal["linear_attention", "full_attention"]] = None
    linear_num_key_heads: PositiveInt | None = None
    linear_num_value_heads: PositiveInt | None = None
    linear_key_head_dim: PositiveInt | None = None
    linear_value_head_dim: PositiveInt | None = None
    linear_conv_kernel_dim: int = 4
    linear_allow_neg_eigval: bool = True
    linear_use_gate: Literal[True] = True
    stated_base: float | None = key(
        1e4, "rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta"
    )
    """A base of null means no RoPE."""

    def has_attention(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] == "full_attention"
        return i % 4 == min(3, self.num_hidden_layers - 1)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.over_all_heads(self.rms_norm_eps),
            rotary=None if self.stated_base is None else Rotary(self.rope),
        )

    def keys_and_values(self) -> tuple[Heads, Heads]:
        count = self.linear_num_key_heads or self.num_attention_heads
        size = self.linear_key_head_dim or 3 * self.hidden_size // (4 * count)
        heads = self.linear_num_value_heads or self.num_attention_heads
        return Heads(count, size), Heads(heads, self.linear_value_head_dim or 2 * size)


class DeltaBlock(Module):
    def __init__(self, c: OlmoHybridConfig, i: int) -> None:
        super().__init__()
        self.delta_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.delta = DeltaNet(
            c.hidden_size,
            *c.keys_and_values(),
            taps=c.linear_conv_kernel_dim,
            act=c.hidden_act,
            strength=2.0 if c.linear_allow_neg_eigval else 1.0,
        )
        self.pre_mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        h = h + self.delta(self.delta_norm(h))
        return h + self.mlp(self.pre_mlp_norm(h))


class OlmoHybridForCausalLM(CausalLM):
    def __init__(self, c: OlmoHybridConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[
                olmo2.Olmo2Block(c, i) if c.has_attention(i) else DeltaBlock(c, i)
                for i in range(c.num_hidden_layers)
            ],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: OlmoHybridConfig) -> WeightMap:
    return WeightMap(
        olmo2.WEIGHTS.model,
        blocks="model.layers.{i}",
        block={
            **olmo2.WEIGHTS.block,
            "attn_norm": ["post_attention_layernorm", "feedforward_layer_norm"],
            "delta_norm": ["attention_layer_norm", "input_layernorm"],
            "pre_mlp_norm": ["feedforward_layer_norm", "post_attention_layernorm"],
            **delta_weights(*c.keys_and_values()),
        },
        ignore=["mtp*"],
    )


OLMO_HYBRID = Architecture(
    entry_class=OlmoHybridForCausalLM,
    config=OlmoHybridConfig,
    weights=weights,
    model_type="olmo_hybrid",
    examples=examples.OLMO_HYBRID,
)
