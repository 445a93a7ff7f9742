"""Qwen2-MoE: Qwen2's attention, routed experts, and a shared expert with its own gate."""

from typing import Self

import torch
from pydantic import model_validator

from archzoo import Architecture, Stream, WindowedConfig
from archzoo.layers import Attention, ColumnLinear, GatedMLP, Rotary
from archzoo_moe import examples
from archzoo_moe.decoder import MoeBlock
from archzoo_moe.qwen import WEIGHTS, QwenMoeConfig, QwenMoeForCausalLM


class Qwen2MoeConfig(QwenMoeConfig, WindowedConfig):
    intermediate_size: int = 5632
    moe_intermediate_size: int = 1408
    shared_expert_intermediate_size: int = 5632
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 16
    num_experts: int = 60
    num_experts_per_tok: int = 4
    qkv_bias: bool = True
    max_window_layers: int = 28

    def slides(self, i: int) -> bool:
        return i % 2 == 0 and i < self.max_window_layers

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.qkv_bias,
            out_bias=False,
            rotary=Rotary(self.rope),
            window=self.window(i) if self.use_sliding_window else None,
        )

    def sparse_block(self, i: int) -> MoeBlock:
        return Qwen2MoeBlock(self, i)

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if not self.use_sliding_window and "sliding_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has sliding_attention, but use_sliding_window is false")
        return self


class SharedExpert(GatedMLP):
    def __init__(self, c: Qwen2MoeConfig) -> None:
        super().__init__(c.hidden_size, c.shared_expert_intermediate_size, act=c.hidden_act)
        self.share = ColumnLinear(c.hidden_size, 1)

    def forward(self, x: Stream) -> Stream:
        # Scaling before the last projection leaves that free to fuse with the residual add.
        return self.down(self.gate_up(x) * torch.sigmoid(self.share(x).tensor()))


class Qwen2MoeBlock(MoeBlock):
    def __init__(self, c: Qwen2MoeConfig, i: int) -> None:
        super().__init__(c, i)
        self.shared = SharedExpert(c)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return h + self.mlp(x) + self.shared(x)


class Qwen2MoeForCausalLM(QwenMoeForCausalLM):
    pass


QWEN2_MOE = Architecture(
    entry_class=Qwen2MoeForCausalLM,
    config=Qwen2MoeConfig,
    weights=WEIGHTS,
    model_type="qwen2_moe",
    examples=examples.QWEN2_MOE,
)
