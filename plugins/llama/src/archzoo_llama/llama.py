"""Llama: pre-norm blocks of attention with RoPE and a gated MLP."""

from collections.abc import Callable
from typing import Any

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_llama import examples


class LlamaConfig(Config):
    """Derived families change the defaults, and override the methods that build a block's parts."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()

    def attention(self, i: int) -> Module:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=Rotary(self.rope),
        )

    def mlp(self, i: int) -> Module:
        d = self.hidden_size
        return GatedMLP(d, self.intermediate_size, act=self.hidden_act, bias=self.mlp_bias)

    def norm(self) -> Module:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)


class LlamaBlock(Module):
    def __init__(self, c: LlamaConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = c.norm()
        self.attn = c.attention(i)
        self.mlp_norm = c.norm()
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class LlamaForCausalLM(CausalLM):
    def __init__(self, c: LlamaConfig, block: Callable[[Any, int], Module] = LlamaBlock) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

LLAMA = Architecture(
    entry_class=LlamaForCausalLM,
    config=LlamaConfig,
    weights=WEIGHTS,
    model_type="llama",
    examples=examples.LLAMA,
)
