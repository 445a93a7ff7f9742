"""DeepSeek-V2: V3's attention, and a softmax router that may keep to the best groups."""

from typing import Any, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from archzoo import Architecture, Stream, Unsupported, key
from archzoo.layers import Router, Routing
from archzoo_deepseek import examples
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config, weights


class GroupRouter(Router):
    """A group of consecutive experts is as good as its best one."""

    def __init__(
        self, hidden: int, experts: int, top_k: int, groups: int, kept: int, scale: float
    ) -> None:
        super().__init__(hidden, experts, top_k)
        if not 1 <= kept <= groups or experts % groups or top_k > experts // groups * kept:
            raise Unsupported(
                f"n_group={groups}, topk_group={kept} leave no {top_k} of {experts} experts"
            )
        self.groups, self.kept, self.scale = groups, kept, scale

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        if self.kept == self.groups:
            ids, shares = super().choose(logits, x)
        else:
            grouped = logits.softmax(-1).unflatten(1, (self.groups, -1))
            best = grouped.amax(-1)
            kept = torch.zeros_like(best).scatter_(1, best.topk(self.kept).indices, 1)
            shares, ids = (grouped * kept[..., None]).flatten(1).topk(self.top_k)
        return Routing(ids, shares if self.scale == 1 else shares * self.scale)


class DeepseekV2Config(DeepseekV3Config):
    vocab_size: int = 102400
    hidden_size: int = 4096
    intermediate_size: int = 11008
    moe_intermediate_size: int = 1407
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    first_k_dense_replace: int = 0
    n_routed_experts: int = key(64, "num_experts")
    n_shared_experts: int = 2
    num_experts_per_tok: int = 6
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: Literal[False] | None = False
    routed_scaling_factor: float = 1.0
    max_position_embeddings: int = 2048
    mlp_bias: Literal[False] = False
    rope_interleave: Literal[True] = True
    scoring_func: Literal["softmax"] = "softmax"  # type: ignore[assignment]
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, raw: Any) -> Any:
        nullable = "n_group", "topk_group", "num_experts_per_tok"
        return {k: v for k, v in raw.items() if v is not None or k not in nullable}

    def router(self) -> Router:
        groups = (1, 1) if self.topk_method == "greedy" else (self.n_group, self.topk_group)
        sizes = self.hidden_size, self.n_routed_experts, self.num_experts_per_tok
        return GroupRouter(*sizes, *groups, self.routed_scaling_factor)


class DeepseekV2ForCausalLM(DeepseekMoeForCausalLM):
    pass


DEEPSEEK_V2 = Architecture(
    entry_class=DeepseekV2ForCausalLM,
    config=DeepseekV2Config,
    weights=weights,
    model_type="deepseek_v2",
    examples=examples.DEEPSEEK_V2,
)
