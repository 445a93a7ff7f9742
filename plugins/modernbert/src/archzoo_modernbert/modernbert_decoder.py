"""Ettin's decoders: ModernBERT's blocks made causal, and a dense layer before the head."""

from typing import Annotated, Self

from pydantic import PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import (
    Attention,
    ColumnLinear,
    Embedding,
    GatedMLP,
    Head,
    LayerNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
)
from archzoo_modernbert import examples

FULL = RopeKeys(theta="global_rope_theta", layer_type="full_attention")
SLIDING = RopeKeys(theta="local_rope_theta", layer_type="sliding_attention")


class ModernBertDecoderConfig(WindowedConfig):
    vocab_size: int = 50368
    hidden_size: int = 768
    intermediate_size: int = 1152
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    hidden_activation: str = "gelu"
    classifier_activation: str = "gelu"
    max_position_embeddings: int = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    classifier_bias: bool = False
    decoder_bias: bool = True
    tie_word_embeddings: bool = True
    local_attention: int = 128
    sliding_window: int | None = None
    global_attn_every_n_layers: PositiveInt = 3
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(theta=160_000)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec()

    @model_validator(mode="after")
    def _window_is_half(self) -> Self:
        self.sliding_window = self.sliding_window or self.local_attention // 2
        return self

    def slides(self, i: int) -> bool:
        return i % self.global_attn_every_n_layers != 0

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.norm_eps, bias=self.norm_bias)


class ModernBertDecoderBlock(Module):
    def __init__(self, c: ModernBertDecoderConfig, i: int) -> None:
        super().__init__()
        d, window = c.hidden_size, c.window(i)
        rotary = Rotary(c.full_rope if window is None else c.sliding_rope)
        self.attn_norm = c.norm() if i else None  # the embedding's norm serves the first block
        self.attn = Attention(
            d, c.num_attention_heads, bias=c.attention_bias, rotary=rotary, window=window
        )
        self.mlp_norm = c.norm()
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_activation, bias=c.mlp_bias)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(h if self.attn_norm is None else self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class PredictionHead(Head):
    def __init__(self, c: ModernBertDecoderConfig) -> None:
        d = c.hidden_size
        super().__init__(d, c.vocab_size, tied=c.tie_word_embeddings, bias=c.decoder_bias)
        self.dense = ColumnLinear(d, d, bias=c.classifier_bias, act=c.classifier_activation)
        self.norm = c.norm()

    def forward(self, x: Stream) -> Tensor:
        return super().forward(self.norm(self.dense(x)))


class ModernBertDecoderForCausalLM(CausalLM):
    def __init__(self, c: ModernBertDecoderConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            enter=c.norm(),
            blocks=[ModernBertDecoderBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=PredictionHead(c),
        )


WEIGHTS = WeightMap(
    {
        "{embed,enter}": "model.embeddings.{tok_embeddings,norm}",
        "norm": "model.final_norm",
        "head": "decoder",
        "head.{dense,norm}": "lm_head.{}",
    },
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{}_norm",
        "attn.{q,k,v,o}": "attn.{q_proj,k_proj,v_proj,Wo}",
        "mlp.{gate,up}": "mlp.Wi",
        "mlp.down": "mlp.Wo",
    },
)

MODERNBERT_DECODER = Architecture(
    entry_class=ModernBertDecoderForCausalLM,
    config=ModernBertDecoderConfig,
    weights=WEIGHTS,
    model_type="modernbert-decoder",
    examples=examples.MODERNBERT_DECODER,
)
