"""Aria's language model: Llama's attention, with experts stored [in, out] and a shared expert."""

from typing import Literal

from archzoo import Architecture, Module, Stored, WeightMap, key
from archzoo.layers import Router
from archzoo_aria import examples
from archzoo_deepseek.decoder import (
    ATTENTION,
    ROUTER,
    DeepseekMoeForCausalLM,
    MoeDecoderConfig,
    weight_map,
)
from archzoo_llama.llama import LlamaConfig


class AriaTextConfig(MoeDecoderConfig, LlamaConfig):
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 4096
    moe_intermediate_size: int = key(4096, "intermediate_size")
    num_hidden_layers: int = 32
    moe_num_experts: int = 8
    moe_topk: int = 2
    moe_num_shared_experts: int = 2
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False
    rms_norm_eps: float = 1e-6

    def attention(self, i: int) -> Module:
        return LlamaConfig.attention(self, i)

    def has_experts(self, i: int) -> bool:
        return True

    def router(self) -> Router:
        return Router(self.hidden_size, self.moe_num_experts, self.moe_topk, normalize=True)

    def shared_width(self) -> int:
        return self.intermediate_size * self.moe_num_shared_experts


class AriaTextForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: AriaTextConfig) -> WeightMap:
    def stacked(*names: str) -> list[Stored]:
        return [Stored(f"mlp.experts.{name}", weight="", transposed=True) for name in names]

    own = {
        ROUTER: "mlp.router.{weight,selection_bias}",
        "mlp.{gate,up}": stacked("fc1.weight", "gate_up_proj"),
        "mlp.down": stacked("fc2.weight", "down_proj"),
    }
    return weight_map(c, ATTENTION | own)


ARIA_TEXT = Architecture(
    entry_class=AriaTextForCausalLM,
    config=AriaTextConfig,
    weights=weights,
    model_type="aria_text",
    examples=examples.ARIA_TEXT,
)
