"""Trinity (`afmoe`): gated attention with RoPE only in the windows, sandwich norms, and experts."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, CausalLM, WeightMap, WindowedConfig, key
from archzoo.layers import Attention, Embedding, Head, RMSNorm, RopeSpec, Rotary
from archzoo_arcee import examples
from archzoo_deepseek.decoder import ATTENTION, ROUTER, DeepseekMoeConfig, weight_map
from archzoo_deepseek.sandwich import SandwichBlock
from archzoo_llama.gated import GatedAttention


class AfmoeConfig(DeepseekMoeConfig, WindowedConfig):
    vocab_size: int = 200192
    hidden_size: int = 2048
    intermediate_size: int = 6144
    moe_intermediate_size: int = 1408
    num_hidden_layers: int = 32
    first_k_dense_replace: int = key(1, "num_dense_layers")
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int | None = 1024
    global_attn_every_n_layers: PositiveInt = 4
    n_routed_experts: int = key(64, "num_experts")
    n_shared_experts: int = key(2, "num_shared_experts")
    num_experts_per_tok: int = 6
    routed_scaling_factor: float = key(1.0, "route_scale")
    mup_enabled: bool | None = False
    max_position_embeddings: int = 16384
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec()
    # Published configs state these, and transformers assumes these values.
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    norm_topk_prob: Literal[True] = key(True, "route_norm")
    score_func: Literal["sigmoid"] = "sigmoid"

    def slides(self, i: int) -> bool:
        return (i + 1) % self.global_attn_every_n_layers != 0

    def attention(self, i: int) -> Attention:
        return GatedAttention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if self.window(i) else None,
            window=self.window(i),
        )


class AfmoeForCausalLM(CausalLM):
    def __init__(self, c: AfmoeConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5 if c.mup_enabled else 1.0),
            blocks=[SandwichBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: AfmoeConfig) -> WeightMap:
    own = {
        "attn.gate": "self_attn.gate_proj",
        "{attn,mlp}_out_norm": "post_{attention,mlp}_layernorm",
        "mlp_norm": "pre_mlp_layernorm",
        ROUTER: "mlp.{router.gate.weight,expert_bias}",
    }
    return weight_map(c, ATTENTION | own)


AFMOE = Architecture(
    entry_class=AfmoeForCausalLM,
    config=AfmoeConfig,
    weights=weights,
    model_type="afmoe",
    examples=examples.AFMOE,
)
