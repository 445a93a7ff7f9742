"""Laguna: attention with a softplus gate and a head count for each layer, and capped routing."""

from typing import Annotated, Any, ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor

from archzoo import Architecture, ByLayer, Stream, WeightMap
from archzoo.layers import Attention, RMSNorm, RopeSpec, Router, Routing, SigmoidRouter
from archzoo_deepseek.decoder import (
    ATTENTION,
    ROUTER,
    DeepseekMoeForCausalLM,
    MoeDecoderConfig,
    weight_map,
)
from archzoo_laguna import examples
from archzoo_llama.gated import HeadGatedAttention
from archzoo_llama.layer_rope import FULL, SLIDING, LayerRopeConfig


class CappedRouter(SigmoidRouter):
    def __init__(self, hidden: int, experts: int, top_k: int, scale: float, cap: float) -> None:
        super().__init__(hidden, experts, top_k, normalize=True, scale=scale)
        self.cap = cap

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        return super().choose(self.cap * (logits / self.cap).tanh() if self.cap > 0 else logits, x)


class LagunaConfig(MoeDecoderConfig, LayerRopeConfig):
    assumed_rope: ClassVar[dict[str, Any]] = {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {},
    }

    vocab_size: int = 100352
    hidden_size: int = 2048
    intermediate_size: int = 8192
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    num_hidden_layers: int = 40
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    num_attention_heads: int = 48
    num_attention_heads_per_layer: ByLayer[int] = None
    num_key_value_heads: int = 8
    head_dim: int = 128
    attention_bias: bool = False
    gating: Literal[True, "per-head", "per-element"] = True
    sliding_window: int = 512
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_routed_scaling_factor: float = 1.0
    moe_router_logit_softcapping: float = 0.0
    moe_apply_router_weight_on_input: Literal[False] = False
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-6
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(partial=1)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec(partial=1)

    def slides(self, i: int) -> bool:
        return False

    def attention(self, i: int) -> Attention:
        heads = self.num_attention_heads_per_layer
        return HeadGatedAttention(
            self.hidden_size,
            self.num_attention_heads if heads is None else heads[i],
            per_head=self.gating != "per-element",
            function=F.softplus,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=self.rotary(i),
            window=self.window(i),
        )

    def has_experts(self, i: int) -> bool:
        return i > 0 if self.mlp_layer_types is None else self.mlp_layer_types[i] == "sparse"

    def router(self) -> Router:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok
        return CappedRouter(
            *sizes, self.moe_routed_scaling_factor, self.moe_router_logit_softcapping
        )

    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size


class LagunaForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: LagunaConfig) -> WeightMap:
    bias = "e_score_correction_bias"
    own = {
        "attn.gate": "self_attn.g_proj",
        ROUTER: [f"mlp.{{gate.weight,experts.{bias}}}", f"mlp.gate.{{weight,{bias}}}"],
        "shared.{gate,up,down}": ["mlp.shared_expert.{}_proj", "mlp.shared_experts.{}_proj"],
    }
    return weight_map(c, ATTENTION | own)


LAGUNA = Architecture(
    entry_class=LagunaForCausalLM,
    config=LagunaConfig,
    weights=weights,
    model_type="laguna",
    examples=examples.LAGUNA,
)
