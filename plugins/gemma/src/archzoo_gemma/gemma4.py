"""Gemma 4's language model: Gemma 4 Unified with per-layer embeddings and experts."""

from functools import partial
from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, model_validator
from torch import Tensor, nn

from archzoo import Architecture, Carry, Module, Stored, Stream, TokenIds, WeightMap
from archzoo.layers import Attention, ColumnLinear, Embedding, Experts, RMSNorm, Router, Routing
from archzoo_gemma import examples, gemma4_unified
from archzoo_gemma.gemma4_unified import (
    Gemma4UnifiedBlock,
    Gemma4UnifiedConfig,
    Gemma4UnifiedForCausalLM,
)


class Gemma4Config(Gemma4UnifiedConfig):
    max_position_embeddings: int = 131072
    sliding_window: int = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: NonNegativeInt = 256
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and None in sizes:
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return self


class PerLayerInputs(Module):
    """A vector for each token and block, from a table and from the token's embedding."""

    def __init__(self, c: Gemma4Config) -> None:
        super().__init__()
        self.size = size = c.hidden_size_per_layer_input
        self.ids, self.carry = TokenIds(), Carry(c.num_hidden_layers * size)
        self.embed = Embedding(c.vocab_size_per_layer_input, self.carry.width, scale=size**0.5)
        self.project = ColumnLinear(c.hidden_size, self.carry.width)
        self.norm = RMSNorm(size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        projected = (self.project(h) * h.shape[1] ** -0.5).tensor()
        normed = self.norm(h.like(projected.view(-1, self.size))).tensor()
        self.carry.put((self.embed(self.ids(h)) + normed.view_as(projected)) * 0.5**0.5)
        return h


class PerLayerBranch(Module):
    """A block's own vector, gated by the stream and projected to its width."""

    def __init__(self, c: Gemma4Config, carry: Carry, i: int) -> None:
        super().__init__()
        size = c.hidden_size_per_layer_input
        self.carry, self.columns = carry, slice(i * size, (i + 1) * size)
        self.gate = ColumnLinear(c.hidden_size, size, act=c.hidden_activation)
        self.up = ColumnLinear(size, c.hidden_size)

    def forward(self, h: Stream) -> Stream:
        return self.up(self.gate(h) * self.carry.get(h).tensor()[:, self.columns])


class Gemma4Router(Router):
    def __init__(self, hidden: int, experts: int, top_k: int) -> None:
        super().__init__(hidden, experts, top_k, normalize=True)
        self.expert_scale = nn.Parameter(torch.empty(experts))

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        ids, weights = super().choose(logits * self.inputs**-0.5, x)
        return Routing(ids, weights * self.expert_scale[ids])


class Gemma4Experts(Experts):
    def __init__(self, c: Gemma4Config) -> None:
        d, width = c.hidden_size, c.moe_intermediate_size or 0
        router = Gemma4Router(d, c.num_experts or 0, c.top_k_experts or 0)
        super().__init__(d, width, router, act=c.hidden_activation)
        self.router_norm = RMSNorm(d, c.rms_norm_eps)

    def forward(self, x: Stream, route: Stream | Routing | None = None) -> Stream:
        return super().forward(x, self.router_norm(route))


class Gemma4Block(Gemma4UnifiedBlock):
    def __init__(self, carry: Carry | None, c: Gemma4Config, attn: Attention, i: int) -> None:
        super().__init__(c, attn, i)
        norm = partial(RMSNorm, c.hidden_size, c.rms_norm_eps)
        self.experts = Gemma4Experts(c) if c.enable_moe_block else None
        if self.experts is not None:
            self.dense_out_norm, self.experts_norm, self.experts_out_norm = norm(), norm(), norm()
        self.per_layer = None if carry is None else PerLayerBranch(c, carry, i)
        if self.per_layer is not None:
            self.per_layer_norm = norm()

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        y = self.mlp(self.mlp_norm(h))
        if self.experts is not None:
            y = self.dense_out_norm(y)
            y = y + self.experts_out_norm(self.experts(self.experts_norm(h), route=h))
        h = h + self.mlp_out_norm(y)
        if self.per_layer is not None:
            h = h + self.per_layer_norm(self.per_layer(h))
        return h * self.scale


class Gemma4ForCausalLM(Gemma4UnifiedForCausalLM):
    def __init__(self, c: Gemma4Config) -> None:
        inputs = PerLayerInputs(c) if c.hidden_size_per_layer_input else None
        super().__init__(c, partial(Gemma4Block, None if inputs is None else inputs.carry), inputs)


MODEL = {
    "enter.embed": "model.embed_tokens_per_layer",
    "enter.{project,norm}": "model.per_layer_{model_projection,projection_norm}",
}
BLOCK: dict[str, str | Stored] = {
    "per_layer.{gate,up}": "per_layer_{input_gate,projection}",
    "per_layer_norm": "post_per_layer_input_norm",
    "{dense,experts}_out_norm": "post_feedforward_layernorm_{1,2}",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts.router_norm.weight": "router.scale",
    "experts.router.{weight,expert_scale}": "router.{proj.weight,per_expert_scale}",
    "experts.{gate,up}": Stored("experts.gate_up_proj", weight=""),
    "experts.down": Stored("experts.down_proj", weight=""),
}


def weights(c: Gemma4Config) -> WeightMap:
    base = gemma4_unified.weights(c)
    return WeightMap(
        base.model | MODEL, blocks=base.blocks, block=base.block | BLOCK, ignore=base.ignore
    )


GEMMA4 = Architecture(
    entry_class=Gemma4ForCausalLM,
    config=Gemma4Config,
    weights=weights,
    model_type="gemma4_text",
    model_types=["gemma4"],
    class_names=["Gemma4ForConditionalGeneration"],
    examples=examples.GEMMA4,
)
