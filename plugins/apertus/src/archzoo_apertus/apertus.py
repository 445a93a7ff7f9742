"""Apertus: Llama's blocks, with per-head QK-norm and an ungated xIELU MLP."""

from typing import Any, Literal

from pydantic import model_validator

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import (
    Attention,
    ColumnLinear,
    Embedding,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    RowLinear,
)
from archzoo_apertus import examples
from archzoo_apertus.xielu import XIELU


class ApertusConfig(Config):
    vocab_size: int = 131072
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: Literal["xielu"] = "xielu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    max_position_embeddings: int = 65536
    rope: RopeSpec = RopeSpec(theta=12e6)

    @model_validator(mode="before")
    @classmethod
    def _scaled_unless_stated(cls, raw: Any) -> Any:
        """With neither key, transformers ignores `rope_theta` and assumes a scaling."""
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        table = {"rope_type": "llama3", "rope_theta": 12e6, "factor": 8.0}
        table |= {"original_max_position_embeddings": 8192}
        return raw | {"rope_parameters": table | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}


class ApertusMLP(Module):
    def __init__(self, c: ApertusConfig) -> None:
        super().__init__()
        self.up = ColumnLinear(c.hidden_size, c.intermediate_size)
        self.act = XIELU()
        self.down = RowLinear(c.intermediate_size, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.act(self.up(x)))


class ApertusBlock(Module):
    def __init__(self, c: ApertusConfig) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps),
            rotary=Rotary(c.rope),
        )
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = ApertusMLP(c)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class ApertusForCausalLM(CausalLM):
    def __init__(self, c: ApertusConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[ApertusBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "attention_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp_norm": "feedforward_layernorm",
        "mlp.{up,down}": "mlp.{}_proj",
        "mlp.act": "mlp.act_fn",
    },
)

APERTUS = Architecture(
    entry_class=ApertusForCausalLM,
    config=ApertusConfig,
    weights=WEIGHTS,
    model_type="apertus",
    examples=examples.APERTUS,
)
