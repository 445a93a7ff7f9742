"""Flint: attention sinks, RoPE only in the windows, and experts mixed by their sigmoids."""

from pydantic import NonNegativeInt, PositiveInt

from archzoo import Architecture, WeightMap, WindowedConfig
from archzoo.layers import Attention, RMSNorm, RopeSpec, Rotary
from archzoo_deepseek.decoder import ATTENTION, DeepseekMoeForCausalLM, QwenKeysConfig, weight_map
from archzoo_deepseek.routers import UnbiasedRouter
from archzoo_flint import examples


class FlintAttention(Attention):
    keep_fp32 = ("sinks",)


class FlintConfig(QwenKeysConfig, WindowedConfig):
    router_class = UnbiasedRouter

    vocab_size: int = 150144
    hidden_size: int = 2048
    intermediate_size: int = 6144
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 1024
    num_hidden_layers: int = 49
    num_attention_heads: int = 32
    num_key_value_heads: int = 4
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int = 513
    num_experts: NonNegativeInt = 256
    num_experts_per_tok: int = 6
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        return not (i < 2 or i % 4 == 1 or i == self.num_hidden_layers - 1)

    def attention(self, i: int) -> Attention:
        return FlintAttention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if self.window(i) else None,
            window=self.window(i),
            sinks=True,
        )

    def has_experts(self, i: int) -> bool:
        dense = (0, 1) if self.mlp_only_layers is None else self.mlp_only_layers
        return i not in dense and self.num_experts > 0 and (i + 1) % self.decoder_sparse_step == 0


class FlintForCausalLM(DeepseekMoeForCausalLM):
    pass


def weights(c: FlintConfig) -> WeightMap:
    own = {
        "attn.sinks": ["self_attn.softmax_offset", "self_attn.sinks"],
        "shared.{gate,up,down}": "mlp.shared_expert.{}_proj",
    }
    return weight_map(c, ATTENTION | own)


FLINT = Architecture(
    entry_class=FlintForCausalLM,
    config=FlintConfig,
    weights=weights,
    model_type="flint",
    examples=examples.FLINT,
)
