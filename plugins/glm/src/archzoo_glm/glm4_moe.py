"""GLM-4.5 (`glm4_moe`): after some dense blocks, shared experts and ones routed by sigmoid."""

from pydantic import Field

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import (
    Attention,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    SigmoidRouter,
)
from archzoo_glm import examples


class Glm4MoeConfig(Config):
    vocab_size: int = 151552
    hidden_size: int = 4096
    intermediate_size: int = 10944
    moe_intermediate_size: int = 1408
    num_hidden_layers: int = 46
    first_k_dense_replace: int = 1
    num_nextn_predict_layers: int = Field(1, ge=0, le=64)
    num_attention_heads: int = 96
    num_key_value_heads: int = 8
    head_dim: int | None = None
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: int = key(128, "num_local_experts")
    n_shared_experts: int = 1
    num_experts_per_tok: int = 8
    n_group: int = 1
    topk_group: int = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    hidden_act: str = "silu"
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(partial=0.5)


class Glm4MoeBlock(Module):
    def __init__(self, c: Glm4MoeConfig, i: int) -> None:
        super().__init__()
        d, width, act = c.hidden_size, c.moe_intermediate_size, c.hidden_act
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = Attention(
            d,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            out_bias=False,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps) if c.use_qk_norm else None,
            rotary=Rotary(c.rope),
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
            normalize=c.norm_topk_prob,
            scale=c.routed_scaling_factor,
        )
        self.mlp = Experts(d, width, router, act=act)
        self.shared = GatedMLP(d, width * c.n_shared_experts, act=act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        return h + self.mlp(x) + self.shared(x) if self.sparse else h + self.dense(x)


class Glm4MoeForCausalLM(CausalLM):
    def __init__(self, c: Glm4MoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Glm4MoeBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: Glm4MoeConfig) -> WeightMap:
    """The layers after the last block predict further tokens, and are left unread."""
    gate_up, down = (Stored(f"mlp.experts.{name}_proj", weight="") for name in ("gate_up", "down"))
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "attn_norm": "input_layernorm",
            "attn.{q,k,v,o}": "self_attn.{}_proj",
            "attn.{q,k}_norm": "self_attn.{}_norm",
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


GLM4_MOE = Architecture(
    entry_class=Glm4MoeForCausalLM,
    config=Glm4MoeConfig,
    weights=weights,
    model_type="glm4_moe",
    examples=examples.GLM4_MOE,
)
