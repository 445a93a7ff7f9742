"""ERNIE 4.5 with experts, which are chosen by their softmax share plus a bias."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from archzoo import Architecture, Stream, WeightMap, key
from archzoo.layers import Attention, RopeSpec, Rotary, Router, Routing
from archzoo_deepseek.decoder import (
    ATTENTION,
    ROUTER,
    DeepseekMoeForCausalLM,
    MoeDecoderConfig,
    weight_map,
)
from archzoo_ernie import examples


class BiasedRouter(Router):
    keep_fp32 = ("selection_bias",)

    def __init__(self, hidden: int, experts: int, top_k: int, floor: float) -> None:
        super().__init__(hidden, experts, top_k)
        self.selection_bias = nn.Parameter(torch.empty(1, experts))
        self.floor = floor

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        shares = logits.softmax(-1)
        ids = (shares + self.selection_bias).topk(self.top_k).indices
        weights = shares.gather(-1, ids)
        return Routing(ids, weights / weights.sum(-1, keepdim=True).clamp(min=self.floor))


class Ernie4_5_MoeConfig(MoeDecoderConfig):
    vocab_size: int = 103424
    hidden_size: int = 2560
    intermediate_size: int = 12288
    moe_intermediate_size: int = 1536
    num_hidden_layers: int = 28
    num_attention_heads: int = 20
    num_key_value_heads: int = 4
    head_dim: int | None = None
    moe_num_experts: PositiveInt = key(64, "num_experts")
    moe_k: int = key(6, "num_experts_per_tok")
    moe_num_shared_experts: NonNegativeInt = 2
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: float = 1e-12
    use_bias: Literal[False] | None = False
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec(theta=5e5, interleaved=True)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
        )

    def has_experts(self, i: int) -> bool:
        last = i if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        return self.moe_layer_start_index <= i <= last and (i + 1) % self.moe_layer_interval == 0

    def router(self) -> Router:
        return BiasedRouter(self.hidden_size, self.moe_num_experts, self.moe_k, self.moe_norm_min)

    def shared_width(self) -> int | None:
        return self.moe_intermediate_size * self.moe_num_shared_experts or None


class Ernie4_5_MoeForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: Ernie4_5_MoeConfig) -> WeightMap:
    bias = "moe_statics.e_score_correction_bias"
    router = [f"mlp.{{gate.weight,{bias}}}", f"mlp.gate.{{weight,{bias}}}"]
    return weight_map(c, ATTENTION | {ROUTER: router})


ERNIE4_5_MOE = Architecture(
    entry_class=Ernie4_5_MoeForCausalLM,
    config=Ernie4_5_MoeConfig,
    weights=weights,
    model_type="ernie4_5_moe",
    examples=examples.ERNIE4_5_MOE,
)
