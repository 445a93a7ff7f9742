"""Cohere2 with experts after some dense blocks, and optionally RMSNorm and a shared expert."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from archzoo import Architecture, ByLayer, Module, Stream, WeightMap
from archzoo.layers import Experts, GatedMLP, LayerNorm, RMSNorm, Router
from archzoo_cohere import cohere, examples
from archzoo_cohere.cohere2 import Cohere2Config
from archzoo_deepseek.decoder import FEED_FORWARD
from archzoo_deepseek.routers import UnbiasedRouter


class Cohere2MoeConfig(Cohere2Config):
    head_dim: int = 128
    rms_norm_eps: float | None = None
    num_experts: int = 8
    num_experts_per_tok: int = 2
    num_shared_experts: NonNegativeInt = 0
    shared_expert_combination_strategy: Literal["sum", "average"] = "average"
    expert_selection_fn: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = True
    first_k_dense_replace: NonNegativeInt = 0
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    prefix_dense_intermediate_size: int | None = None
    prefix_dense_sliding_window_pattern: PositiveInt = 1

    def slides(self, i: int) -> bool:
        if i < self.first_k_dense_replace:
            return (i + 1) % self.prefix_dense_sliding_window_pattern != 0
        return (i + 1 - self.first_k_dense_replace) % self.sliding_window_pattern != 0

    def is_dense(self, i: int) -> bool:
        types = self.mlp_layer_types
        return i < self.first_k_dense_replace if types is None else types[i] == "dense"

    def has_rope(self, i: int) -> bool:
        forced = self.is_dense(i) and self.prefix_dense_sliding_window_pattern == 1
        return forced or self.window(i) is not None

    def norm(self) -> Module:
        if self.rms_norm_eps is None:
            return LayerNorm(self.hidden_size, self.layer_norm_eps, bias=False)
        return RMSNorm(self.hidden_size, self.rms_norm_eps)

    def router(self) -> Router:
        sizes = self.hidden_size, self.num_experts, self.num_experts_per_tok
        if self.expert_selection_fn == "softmax":
            return Router(*sizes, normalize=True)
        return UnbiasedRouter(*sizes, normalize=self.norm_topk_prob)


class Cohere2MoeBlock(Module):
    def __init__(self, c: Cohere2MoeConfig, i: int) -> None:
        super().__init__()
        d, width, act = c.hidden_size, c.intermediate_size, c.hidden_act
        self.norm = c.norm()
        self.attn = c.attention(i)
        self.sparse = not c.is_dense(i)
        if not self.sparse:
            self.dense = GatedMLP(d, c.prefix_dense_intermediate_size or width, act=act)
            return
        self.mlp = Experts(d, width, c.router(), act=act)
        self.shared = GatedMLP(d, width * n, act=act) if (n := c.num_shared_experts) else None
        self.share = 0.5 if c.shared_expert_combination_strategy == "average" else 1.0

    def forward(self, h: Stream) -> Stream:
        x = self.norm(h)
        h = h + self.attn(x)
        if not self.sparse:
            return h + self.dense(x)
        if self.shared is None:
            return h + self.mlp(x)
        return h + self.share * self.mlp(x) + self.share * self.shared(x)


class Cohere2MoeForCausalLM(cohere.CohereForCausalLM):
    def __init__(self, c: Cohere2MoeConfig) -> None:
        super().__init__(c, Cohere2MoeBlock)


WEIGHTS = WeightMap(
    cohere.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={"norm": "input_layernorm", "attn.{q,k,v,o}": "self_attn.{}_proj", **FEED_FORWARD},
)

COHERE2_MOE = Architecture(
    entry_class=Cohere2MoeForCausalLM,
    config=Cohere2MoeConfig,
    weights=WEIGHTS,
    model_type="cohere2_moe",
    reference="archzoo_cohere.references:native",
    examples=examples.COHERE2_MOE,
)
