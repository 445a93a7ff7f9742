"""DeepSeek-V3: multi-head latent attention (MLA) in DeepSeek's MoE decoder."""

import math
from typing import Any, Literal

from archzoo import Architecture, Module, WeightMap, key
from archzoo.layers import LatentAttention, RopeSpec, Rotary
from archzoo_deepseek import examples
from archzoo_deepseek.decoder import DeepseekMoeConfig, DeepseekMoeForCausalLM, weight_map
from archzoo_deepseek.mtp import mtp


class DeepseekV3Config(DeepseekMoeConfig):
    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    moe_intermediate_size: int = 2048
    num_hidden_layers: int = 61
    first_k_dense_replace: int = 3
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False
    n_routed_experts: int = key(256, "num_local_experts")
    n_group: int = 8
    topk_group: int = 4
    routed_scaling_factor: float = 2.5
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec()
    rope_interleave: bool | None = True
    # The checkpoints' own code reads these; transformers assumes these values.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def softmax_scale(self) -> float:
        """Includes YaRN's `mscale_all_dim`. `Rotary` applies the other factor, to cos and sin."""
        rope, size = self.rope, self.qk_nope_head_dim + self.qk_rope_head_dim
        growth = 0.0 if rope.kind == "default" else math.log(max(rope.factor or 1, 1))
        return (1 + 0.1 * (rope.mscale_all_dim or 0) * growth) ** 2 / math.sqrt(size)

    def indexer(self, i: int) -> Module | None:
        return None

    def attention(self, i: int) -> Module:
        return self.latent_attention(i, LatentAttention)

    def latent_attention(
        self, i: int, kind: type[LatentAttention], eps: float = 1e-6, **more: Any
    ) -> Module:
        """For a subclass, or further options. The norms' `eps` does not follow rms_norm_eps."""
        return kind(
            self.hidden_size,
            self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            rotary=Rotary(self.rope.model_copy(update={"interleaved": bool(self.rope_interleave)})),
            scale=self.softmax_scale(),
            eps=eps,
            bias=self.attention_bias,
            indexer=self.indexer(i),
            **more,
        )


class DeepseekV3ForCausalLM(DeepseekMoeForCausalLM):
    pass


ATTENTION = {
    "attn.{q,q_a,q_b,kv_b,o}": "self_attn.{}_proj",
    "attn.kv_a": "self_attn.kv_a_proj_with_mqa",
    "attn.{q,kv}_norm": "self_attn.{}_a_layernorm",
}


def weights(c: DeepseekV3Config) -> WeightMap:
    return weight_map(c, ATTENTION)


DEEPSEEK_V3 = Architecture(
    entry_class=DeepseekV3ForCausalLM,
    config=DeepseekV3Config,
    weights=weights,
    model_type="deepseek_v3",
    model_types=["kimi_k2"],
    examples=examples.DEEPSEEK_V3,
    mtp=mtp(weights),
)
