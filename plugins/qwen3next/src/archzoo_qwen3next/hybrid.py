"""Shared by Qwen3-Next and Qwen3.5: Gated DeltaNet in most blocks, gated attention in the rest."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from archzoo import CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import (
    Attention,
    ColumnLinear,
    Embedding,
    GatedDeltaNet,
    GatedMLP,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
)


class HybridConfig(Config):
    vocab_size: int = 151936
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 48
    num_attention_heads: int = 16
    num_key_value_heads: int = 2
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(partial=0.25)

    def has_attention(self, i: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[i] == "full_attention"
        return (i + 1) % self.full_attention_interval == 0

    def mlp(self, i: int) -> Module:
        return GatedMLP(self.hidden_size, self.intermediate_size, act=self.hidden_act)

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        return self


class GatedAttention(Attention):
    def __init__(self, c: HybridConfig, indexer: Module | None = None) -> None:
        super().__init__(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps, offset=1),
            rotary=Rotary(c.rope),
            indexer=indexer,
        )
        self.gate = ColumnLinear(c.hidden_size, self.o.inputs, bias=c.attention_bias, act="sigmoid")

    def forward(self, x: Stream) -> Stream:
        gate, index = self.gate(x), None if self.indexer is None else x
        return self.o(self.attend(self.qkv(x), index=index) * gate)


def delta_net(c: HybridConfig, gate: str = "silu") -> GatedDeltaNet:
    return GatedDeltaNet(
        c.hidden_size,
        c.linear_num_value_heads,
        key_heads=c.linear_num_key_heads,
        key_dim=c.linear_key_head_dim,
        value_dim=c.linear_value_head_dim,
        taps=c.linear_conv_kernel_dim,
        act=c.hidden_act,
        eps=c.rms_norm_eps,
        gate=gate,
    )


class HybridBlock(Module):
    def __init__(self, c: HybridConfig, i: int) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.attn = GatedAttention(c) if c.has_attention(i) else None
        self.delta = None if c.has_attention(i) else delta_net(c)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1)
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        mixer = self.attn or self.delta
        assert mixer is not None
        h = h + mixer(self.mixer_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class HybridForCausalLM(CausalLM):
    def __init__(self, c: HybridConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[HybridBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weight_map(c: HybridConfig, more: Mapping[str, Any]) -> WeightMap:
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "mixer_norm": "input_layernorm",
            "attn.{q,gate}": Stored("self_attn.q_proj", groups=c.num_attention_heads),
            "attn.{k,v,o}": "self_attn.{}_proj",
            "attn.{q,k}_norm": "self_attn.{}_norm",
            "delta": "linear_attn",
            "delta.{conv,norm,o}": "linear_attn.{conv1d,norm,out_proj}",
            "mlp_norm": "post_attention_layernorm",
            "mlp.{gate,up,down}": "mlp.{}_proj",
            **more,
        },
        ignore=["mtp.*", "model.visual.*"],
    )
