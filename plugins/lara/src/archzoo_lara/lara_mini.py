"""Lara Mini: Gated DeltaNet, windows with RoPE and full attention without, each before experts."""

from typing import Literal

from archzoo import Architecture, ByLayer, Module, Stream, WeightMap
from archzoo.layers import Attention, GatedDeltaNet, RMSNorm, RopeSpec, Rotary
from archzoo_deepseek.decoder import ATTENTION, DeepseekMoeForCausalLM, QwenKeysConfig, weight_map
from archzoo_lara import examples

Kind = Literal["linear_attention", "sliding_attention", "full_attention"]
PATTERN = "linear", "sliding", "linear", "full", "sliding"


class DeltaNet(Module):
    """Keeps the names of its projections apart from attention's."""

    def __init__(self, c: "LaraMiniConfig") -> None:
        super().__init__()
        self.delta = GatedDeltaNet(
            c.hidden_size,
            c.linear_num_value_heads,
            key_heads=c.linear_num_key_heads,
            key_dim=c.linear_key_head_dim,
            value_dim=c.linear_value_head_dim,
            taps=c.linear_conv_kernel_dim,
            act=c.hidden_act,
            eps=c.rms_norm_eps,
        )

    def forward(self, x: Stream) -> Stream:
        return self.delta(x)


class LaraMiniConfig(QwenKeysConfig):
    vocab_size: int = 151936
    hidden_size: int = 1024
    intermediate_size: int = 0  # no block is dense
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    num_hidden_layers: int = 34
    layer_types: ByLayer[Kind] = None
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int = 512
    linear_num_key_heads: int = 8
    linear_num_value_heads: int = 16
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    num_experts: int = 128
    num_experts_per_tok: int = 4
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec()

    def attention(self, i: int) -> Module:
        kind = self.layer_types[i] if self.layer_types else f"{PATTERN[i % 5]}_attention"
        if kind == "linear_attention":
            return DeltaNet(self)
        slides = kind == "sliding_attention"
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if slides else None,
            window=self.sliding_window if slides else None,
        )


class LaraMiniForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: LaraMiniConfig) -> WeightMap:
    own = {
        "attn.delta": "linear_attn",
        "attn.delta.{q,k,v,z,b,a}": [
            "linear_attn.in_proj",
            "linear_attn.in_proj_{qkv,qkv,qkv,z,b,a}",
        ],
        "attn.delta.norm": ["linear_attn.out_norm", "linear_attn.norm"],
        "attn.delta.{conv,o}": "linear_attn.{conv1d,out_proj}",
        "shared.{gate,up,down}": "mlp.shared_expert.{}_proj",
    }
    return weight_map(c, ATTENTION | own)


LARA_MINI = Architecture(
    entry_class=LaraMiniForCausalLM,
    config=LaraMiniConfig,
    weights=weights,
    model_type="lara_mini",
    examples=examples.LARA_MINI,
)
