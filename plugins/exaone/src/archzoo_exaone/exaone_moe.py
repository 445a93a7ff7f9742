"""K-EXAONE: EXAONE 4's attention, with RoPE only in the windows, in DeepSeek's MoE decoder."""

from typing import Literal

from archzoo import Architecture, WeightMap, key
from archzoo_deepseek.decoder import (
    ATTENTION,
    ROUTER,
    DeepseekMoeForCausalLM,
    ListedMoeConfig,
    weight_map,
)
from archzoo_exaone import examples
from archzoo_exaone.exaone4 import Exaone4Config


class ExaoneMoeConfig(Exaone4Config, ListedMoeConfig):
    moe_intermediate_size: int = 1024
    first_k_dense_replace: int = 1
    n_routed_experts: int = key(64, "num_experts")
    n_shared_experts: int = key(1, "num_shared_experts")
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"


class ExaoneMoeForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: ExaoneMoeConfig) -> WeightMap:
    bias = "e_score_correction_bias"
    router = [f"mlp.{{gate.weight,{bias}}}", f"mlp.gate.{{weight,{bias}}}"]
    return weight_map(c, ATTENTION | {ROUTER: router})


EXAONE_MOE = Architecture(
    entry_class=ExaoneMoeForCausalLM,
    config=ExaoneMoeConfig,
    weights=weights,
    model_type="exaone_moe",
    examples=examples.EXAONE_MOE,
    class_names=["ExaoneMoEForCausalLM"],
)
