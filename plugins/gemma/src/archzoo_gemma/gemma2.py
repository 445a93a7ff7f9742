"""Gemma 2: sandwich norms, soft-capped scores and logits, a sliding window on even layers."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import PositiveFloat

from archzoo import Architecture, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary, Scoring
from archzoo_gemma import examples


class Gemma2Config(WindowedConfig):
    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    use_bidirectional_attention: Literal[False] | None = None
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        return i % 2 == 0

    def attention(self, i: int) -> Attention:
        scale = self.query_pre_attn_scalar**-0.5
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope),
            window=self.window(i),
            scoring=Scoring(scale=scale, soft_cap=self.attn_logit_softcapping),
        )


class Gemma2Block(Module):
    def __init__(self, c: Gemma2Config, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.attn = c.attention(i)
        self.attn_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_activation)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        return h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class Gemma2ForCausalLM(CausalLM):
    def __init__(self, c: Gemma2Config, block: Callable[[Any, int], Module] = Gemma2Block) -> None:
        d, cap = c.hidden_size, c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps, offset=1),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,attn_out}_norm": "{input,post_attention}_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "{mlp,mlp_out}_norm": "{pre,post}_feedforward_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

GEMMA2 = Architecture(
    entry_class=Gemma2ForCausalLM,
    config=Gemma2Config,
    weights=WEIGHTS,
    model_type="gemma2",
    examples=examples.GEMMA2,
    reference="archzoo_gemma.references:native",
)
