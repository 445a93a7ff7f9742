"""Hunyuan with experts and a shared expert in every block."""

from typing import Any, Literal

from pydantic import field_validator

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Router
from archzoo_deepseek.decoder import (
    ATTENTION,
    ROUTER,
    DeepseekMoeForCausalLM,
    MoeDecoderConfig,
    weight_map,
)
from archzoo_hunyuan import examples
from archzoo_hunyuan.hunyuan_v1_dense import QK_NORMS, HunYuanDenseV1Config


class HunYuanMoEV1Config(HunYuanDenseV1Config, MoeDecoderConfig):
    moe_intermediate_size: int = key(11008, "intermediate_size")
    num_experts: int = key(1, "num_local_experts")
    moe_topk: int = key(1, "num_experts_per_tok")
    use_mixed_mlp_moe: Literal[True] = True

    @field_validator("moe_topk", mode="before")
    @classmethod
    def _same_in_every_block(cls, value: Any) -> Any:
        uniform = isinstance(value, list) and value and value == value[:1] * len(value)
        return value[0] if uniform else value

    def has_experts(self, i: int) -> bool:
        return True

    def router(self) -> Router:
        return Router(self.hidden_size, self.num_experts, self.moe_topk, normalize=True)

    def shared_width(self) -> int:
        return self.intermediate_size


class HunYuanMoEV1ForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: HunYuanMoEV1Config) -> WeightMap:
    own = {
        ROUTER: "mlp.gate.wg.{weight,selection_bias}",
        "shared.{gate,up,down}": "mlp.shared_mlp.{}_proj",
    }
    return weight_map(c, ATTENTION | QK_NORMS | own)


HUNYUAN_V1_MOE = Architecture(
    entry_class=HunYuanMoEV1ForCausalLM,
    config=HunYuanMoEV1Config,
    weights=weights,
    model_type="hunyuan_v1_moe",
    examples=examples.HUNYUAN_V1_MOE,
)
