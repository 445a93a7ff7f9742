"""Granite: Llama with multipliers on the embedding, the scores, the branches and the logits."""

from collections.abc import Callable
from typing import Any

from pydantic import PositiveFloat

from archzoo import Architecture, CausalLM, Module, Stream
from archzoo.layers import Attention, Embedding, Head, RMSNorm, Rotary, Scoring
from archzoo_llama import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig


class GraniteConfig(LlamaConfig):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: PositiveFloat = 1.0

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope),
            scoring=Scoring(scale=self.attention_multiplier),
        )


class GraniteBlock(Module):
    def __init__(self, c: GraniteConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)
        self.scale = c.residual_multiplier

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.attn(self.attn_norm(h))
        return h + self.scale * self.mlp(self.mlp_norm(h))


class GraniteForCausalLM(CausalLM):
    def __init__(
        self, c: GraniteConfig, block: Callable[[Any, int], Module] = GraniteBlock
    ) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=c.embedding_multiplier),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, scale=1 / c.logits_scaling),
        )


GRANITE = Architecture(
    entry_class=GraniteForCausalLM,
    config=GraniteConfig,
    weights=WEIGHTS,
    model_type="granite",
    examples=examples.GRANITE,
)
