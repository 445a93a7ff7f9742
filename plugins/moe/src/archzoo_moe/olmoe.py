"""OLMoE: pre-norm blocks with an MoE, and QK-norm over all heads."""

from archzoo import Architecture, key
from archzoo.layers import Attention, Experts, RMSNorm, Rotary, Router
from archzoo_moe import examples
from archzoo_moe.decoder import WEIGHTS, MoeConfig, MoeForCausalLM


class OlmoeConfig(MoeConfig):
    vocab_size: int = 50304
    hidden_size: int = 2048
    intermediate_size: int = 2048
    num_hidden_layers: int = 16
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    num_experts: int = key(64, "num_local_experts")
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    max_position_embeddings: int = 4096
    attention_bias: bool = False
    clip_qkv: float | None = None
    rms_norm_eps: float = 1e-5

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.over_all_heads(self.rms_norm_eps),
            clip=self.clip_qkv,
            rotary=Rotary(self.rope),
        )

    def mlp(self, i: int) -> Experts:
        d, top_k = self.hidden_size, self.num_experts_per_tok
        router = Router(d, self.num_experts, top_k, normalize=self.norm_topk_prob)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class OlmoeForCausalLM(MoeForCausalLM):
    pass


OLMOE = Architecture(
    entry_class=OlmoeForCausalLM,
    config=OlmoeConfig,
    weights=WEIGHTS,
    model_type="olmoe",
    examples=examples.OLMOE,
)
