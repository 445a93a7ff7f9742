"""DeepSeek-V3: latent attention, and after some dense blocks, routed and shared experts."""

import math
from typing import Literal

from pydantic import Field

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import (
    Embedding,
    Experts,
    GatedMLP,
    Head,
    LatentAttention,
    RMSNorm,
    RopeSpec,
    Rotary,
    SigmoidRouter,
)
from archzoo_deepseek import examples


class DeepseekV3Config(Config):
    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    moe_intermediate_size: int = 2048
    num_hidden_layers: int = 61
    first_k_dense_replace: int = 3
    num_nextn_predict_layers: int = Field(1, ge=0, le=64)
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False
    n_routed_experts: int = key(256, "num_local_experts")
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 8
    topk_group: int = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    hidden_act: str = "silu"
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()
    rope_interleave: bool | None = True
    # The checkpoints' own code reads these; transformers takes these values for granted.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def softmax_scale(self) -> float:
        """With YaRN's second correction. `Rotary` makes the first, on cosines and sines."""
        rope, size = self.rope, self.qk_nope_head_dim + self.qk_rope_head_dim
        growth = 0.0 if rope.kind == "default" else math.log(max(rope.factor or 1, 1))
        return (1 + 0.1 * (rope.mscale_all_dim or 0) * growth) ** 2 / math.sqrt(size)


class DeepseekV3Block(Module):
    def __init__(self, c: DeepseekV3Config, i: int) -> None:
        super().__init__()
        d, width, act = c.hidden_size, c.moe_intermediate_size, c.hidden_act
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = LatentAttention(
            d,
            c.num_attention_heads,
            q_rank=c.q_lora_rank,
            kv_rank=c.kv_lora_rank,
            plain_dim=c.qk_nope_head_dim,
            rotary_dim=c.qk_rope_head_dim,
            value_dim=c.v_head_dim,
            rotary=Rotary(c.rope.model_copy(update={"interleaved": bool(c.rope_interleave)})),
            scale=c.softmax_scale(),
            eps=1e-6,  # whatever rms_norm_eps says
            bias=c.attention_bias,
        )
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.sparse = i >= c.first_k_dense_replace
        if not self.sparse:
            self.dense = GatedMLP(d, c.intermediate_size, act=act)
            return
        router = SigmoidRouter(
            d,
            c.n_routed_experts,
            c.num_experts_per_tok,
            groups=c.n_group,
            top_groups=c.topk_group,
            normalize=bool(c.norm_topk_prob),
            scale=c.routed_scaling_factor,
        )
        self.mlp = Experts(d, width, router, act=act)
        self.shared = GatedMLP(d, width * c.n_shared_experts, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return h + self.mlp(x) + self.shared(x) if self.sparse else h + self.dense(x)


class DeepseekV3ForCausalLM(CausalLM):
    def __init__(self, c: DeepseekV3Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[DeepseekV3Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: DeepseekV3Config) -> WeightMap:
    """The layers after the last block predict further tokens, and are left unread."""
    gate_up, down = (Stored(f"mlp.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "attn_norm": "input_layernorm",
            "attn.{q,q_a,q_b,kv_b,o}": "self_attn.{}_proj",
            "attn.kv_a": "self_attn.kv_a_proj_with_mqa",
            "attn.{q,kv}_norm": "self_attn.{}_a_layernorm",
            "mlp_norm": "post_attention_layernorm",
            "dense.{gate,up,down}": "mlp.{}_proj",
            "mlp.router.{weight,selection_bias}": "mlp.gate.{weight,e_score_correction_bias}",
            "mlp.{gate,up}": ["mlp.experts.{e}.{}_proj", gate_up],
            "mlp.down": ["mlp.experts.{e}.down_proj", down],
            "shared.{gate,up,down}": "mlp.shared_experts.{}_proj",
        },
        ignore=[
            f"model.layers.{c.num_hidden_layers + i}.*" for i in range(c.num_nextn_predict_layers)
        ],
    )


DEEPSEEK_V3 = Architecture(
    entry_class=DeepseekV3ForCausalLM,
    config=DeepseekV3Config,
    weights=weights,
    model_type="deepseek_v3",
    model_types=["kimi_k2"],
    examples=examples.DEEPSEEK_V3,
)
