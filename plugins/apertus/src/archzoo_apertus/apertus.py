"""Apertus: Llama's blocks, with per-head QK-norm and an ungated xIELU MLP."""

from typing import Any, Literal

from pydantic import model_validator

from archzoo import Architecture, Module, Stream, WeightMap
from archzoo.layers import Attention, ColumnLinear, RMSNorm, RopeSpec, Rotary, RowLinear
from archzoo_apertus import examples
from archzoo_apertus.xielu import XIELU
from archzoo_llama import llama


class ApertusConfig(llama.LlamaConfig):
    vocab_size: int = 131072
    intermediate_size: int = 14336
    hidden_act: Literal["xielu"] = "xielu"
    rms_norm_eps: float = 1e-5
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

    def attention(self, i: int) -> Module:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope),
        )

    def mlp(self, i: int) -> Module:
        return ApertusMLP(self)


class ApertusMLP(Module):
    def __init__(self, c: ApertusConfig) -> None:
        super().__init__()
        self.up = ColumnLinear(c.hidden_size, c.intermediate_size)
        self.act = XIELU()
        self.down = RowLinear(c.intermediate_size, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.act(self.up(x)))


class ApertusForCausalLM(llama.LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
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
