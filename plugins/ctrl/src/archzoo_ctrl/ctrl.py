"""CTRL: pre-norm blocks with ReLUs, a scaled embedding, sinusoidal positions and a head bias."""

from typing import Self

from pydantic import model_validator

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm
from archzoo_ctrl import examples
from archzoo_opt.sinusoids import Sinusoids


class CTRLConfig(Config):
    vocab_size: int = 246534
    hidden_size: int = key(1280, "hidden_size", "n_embd")
    dff: int = 8192
    num_hidden_layers: int = key(48, "num_hidden_layers", "n_layer")
    num_attention_heads: int = key(16, "num_attention_heads", "n_head")
    max_position_embeddings: int = key(256, "max_position_embeddings", "n_positions")
    layer_norm_epsilon: float = 1e-6
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _heads_fill_the_width(self) -> Self:
        if self.hidden_size % max(self.num_attention_heads, 1):
            raise ValueError(
                f"n_head={self.num_attention_heads} must divide n_embd={self.hidden_size}"
            )
        return self


class CTRLBlock(Module):
    def __init__(self, c: CTRLConfig) -> None:
        super().__init__()
        self.attn_norm = LayerNorm(c.hidden_size, 1e-6)  # layer_norm_epsilon is the final norm's
        self.attn = Attention(c.hidden_size, c.num_attention_heads, bias=True)
        self.mlp_norm = LayerNorm(c.hidden_size, 1e-6)
        self.mlp = MLP(c.hidden_size, c.dff, act="relu", bias=True)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class CTRLLMHeadModel(CausalLM):
    def __init__(self, c: CTRLConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5),
            enter=Sinusoids(d, d // 2),
            blocks=[CTRLBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(d, c.layer_norm_epsilon),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, bias=True),
        )


WEIGHTS = WeightMap(
    {"embed": "transformer.w", "norm": "transformer.layernorm", "head": "lm_head"},
    blocks="transformer.h.{i}",
    block={
        "{attn,mlp}_norm": "layernorm{1,2}",
        "attn.{q,k,v,o}": "multi_head_attention.{Wq,Wk,Wv,dense}",
        "mlp.{up,down}": "ffn.{0,2}",
    },
)

CTRL = Architecture(
    entry_class=CTRLLMHeadModel,
    config=CTRLConfig,
    weights=WEIGHTS,
    model_type="ctrl",
    examples=examples.CTRL,
)
