"""Llama 4: RoPE within fixed chunks, global layers without it, and one expert for each token."""

import math
from typing import Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from archzoo import Architecture, ByLayer, Module, Stored, Stream, WeightMap
from archzoo.layers import Attention, Experts, GatedMLP, RopeSpec, Rotary, Router, Routing, Scoring
from archzoo_llama import examples, llama
from archzoo_llama.gainless import GainlessRMSNorm


class BestExpert(Router):
    def choose(self, logits: Tensor, x: Stream) -> Routing:
        best, ids = logits.max(1, keepdim=True)
        return Routing(ids, best.sigmoid())


class SparseMLP(Module):
    """The router's weight goes on the expert's input."""

    def __init__(self, hidden: int, width: int, experts: int, act: str) -> None:
        super().__init__()
        self.router = BestExpert(hidden, experts, 1)
        self.experts = Experts(hidden, width, None, count=experts, act=act)
        self.shared = GatedMLP(hidden, width, act=act)

    def forward(self, x: Stream) -> Stream:
        ids, weights = self.router.route(self.router.logits(x), x)
        return self.experts(x * weights, Routing(ids, torch.ones_like(weights))) + self.shared(x)


class Llama4TextConfig(llama.LlamaConfig):
    vocab_size: int = 202048
    hidden_size: int = 5120
    intermediate_size: int = 8192
    intermediate_size_mlp: int = 16384
    num_hidden_layers: int = 48
    num_attention_heads: int = 40
    num_key_value_heads: int = 8
    head_dim: int = 128
    num_local_experts: int = 16
    num_experts_per_tok: Literal[1] = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: PositiveInt = 1
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None
    """Despite the name, 1 where a layer has RoPE."""
    no_rope_layer_interval: PositiveInt = 4
    layer_types: ByLayer[Literal["chunked_attention", "full_attention"]] = None
    attention_chunk_size: PositiveInt | None = 8192
    attn_temperature_tuning: bool | int = True
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=5e5, interleaved=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 < len(self.no_rope_layers or ()) < self.num_hidden_layers:
            raise ValueError("no_rope_layers needs an entry for each of num_hidden_layers")
        if self.use_qk_norm and self.rope.kind in ("yarn", "longrope"):  # they change lengths
            raise ValueError(f"use_qk_norm does not work with rope_type={self.rope.kind!r}")
        if self.max_position_embeddings > 4096 * (self.attention_chunk_size or math.inf):
            raise ValueError("max_position_embeddings is over 4096 times attention_chunk_size")
        return self

    def query_scale(self, positions: Tensor) -> Tensor:
        return 1 + self.attn_scale * ((positions + 1) // self.floor_scale).float().log1p()

    def attention(self, i: int) -> Attention:
        listed, types = self.no_rope_layers, self.layer_types
        rotates = bool(listed[i] if listed else (i + 1) % self.no_rope_layer_interval)
        chunked = rotates if types is None else types[i] == "chunked_attention"
        chunk, mask = self.attention_chunk_size if chunked else None, None
        if chunk:  # the window hides nothing more, but lets the cache drop old pages
            mask = torch.eye(-(-self.max_position_embeddings // chunk), dtype=torch.bool)[None]
        scale = self.query_scale if self.attn_temperature_tuning and not rotates else None
        normed = self.use_qk_norm and rotates
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=GainlessRMSNorm.per_head(self.rms_norm_eps) if normed else None,
            rotary=Rotary(self.rope) if rotates else None,
            window=chunk,
            scoring=Scoring(query_scale=scale, block_mask=mask, block_size=chunk or 1),
        )

    def mlp(self, i: int) -> Module:
        d, listed = self.hidden_size, self.moe_layers
        if (i + 1) % self.interleave_moe_layer_step == 0 if listed is None else i in listed:
            return SparseMLP(d, self.intermediate_size, self.num_local_experts, self.hidden_act)
        return GatedMLP(d, self.intermediate_size_mlp, act=self.hidden_act)


class Llama4ForCausalLM(llama.LlamaForCausalLM):
    pass


GATE_UP, DOWN = (
    Stored(f"feed_forward.experts.{name}_proj", weight="", transposed=True)
    for name in ("gate_up", "down")
)
WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **llama.WEIGHTS.block,
        "mlp.{gate,up,down}": "feed_forward.{}_proj",
        "mlp.router": "feed_forward.router",
        "mlp.experts.{gate,up}": [GATE_UP, "feed_forward.experts.{e}.{}_proj"],
        "mlp.experts.down": [DOWN, "feed_forward.experts.{e}.down_proj"],
        "mlp.shared.{gate,up,down}": "feed_forward.shared_expert.{}_proj",
    },
)

LLAMA4_TEXT = Architecture(
    entry_class=Llama4ForCausalLM,
    config=Llama4TextConfig,
    weights=WEIGHTS,
    model_type="llama4_text",
    examples=examples.LLAMA4_TEXT,
)
