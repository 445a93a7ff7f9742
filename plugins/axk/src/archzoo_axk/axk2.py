"""A.X K2: DeepSeek-V3.2 with gated norms, and a gate on attention that reads the query latent."""

from typing import Any

from pydantic import PositiveInt, field_validator

from archzoo import Architecture, Module, Stored, Stream, WeightMap, key
from archzoo.layers import ColumnLinear, Heads, LatentAttention, RMSNorm
from archzoo_axk import examples
from archzoo_deepseek.decoder import DeepseekMoeBlock, DeepseekMoeForCausalLM, weight_map
from archzoo_deepseek.deepseek_v32 import INDEXER, DeepseekV32Config


class AXK2Config(DeepseekV32Config):
    vocab_size: int = 163840
    hidden_size: int = 2048
    intermediate_size: int = 5120
    moe_intermediate_size: int = 512
    num_hidden_layers: int = 48
    first_k_dense_replace: int = 1
    moe_layer_freq: PositiveInt = 1  # type: ignore[assignment]
    num_attention_heads: int = 32
    q_lora_rank: int = 384
    kv_lora_rank: int = 128
    qk_nope_head_dim: int = 64
    qk_rope_head_dim: int = 32
    v_head_dim: int = 64
    index_n_heads: PositiveInt = 16
    n_routed_experts: int = key(128, "num_local_experts")
    n_group: int = 1
    topk_group: int = 1
    gated_norm_rank: int = 16
    max_position_embeddings: int = 131072

    @field_validator("n_group", "topk_group", mode="before")
    @classmethod
    def _one_group_if_null(cls, value: object) -> object:
        return 1 if value is None else value

    def has_experts(self, i: int) -> bool:
        listed = self.mlp_layer_types is not None
        return DeepseekV32Config.has_experts(self, i) and (listed or i % self.moe_layer_freq == 0)

    def attention(self, i: int) -> Module:
        return self.latent_attention(i, AXK2Attention)


class AXK2Attention(LatentAttention):
    """The queries and the gate read the query latent both with its norm and without."""

    def __init__(self, hidden: int, heads: int, *, q_rank: int, **options: Any) -> None:
        super().__init__(hidden, heads, q_rank=q_rank, **options)
        self.q_b = ColumnLinear(2 * q_rank, self.q_b.outputs)
        self.g = ColumnLinear(2 * q_rank, self.o.inputs, act="sigmoid")

    def forward(self, x: Stream) -> Stream:  # type: ignore[override]
        latent, kv = self.qkv_a(x).split(*self.qkv_a.parts.values())
        normed = self.q_norm(latent)
        both = normed.concat(latent)
        return self.o(self.attend(self.q_b(both), kv, gate=self.g(both), index=(x, normed)))


class GatedRMSNorm(RMSNorm):
    def __init__(self, c: AXK2Config) -> None:
        d, rank = c.hidden_size, c.gated_norm_rank
        super().__init__(d, c.rms_norm_eps)
        self.down = ColumnLinear(d, rank, act="silu", heads=[Heads(1, rank)])
        self.up = ColumnLinear(rank, d, act="sigmoid", heads=[Heads(1, d)])

    def forward(self, x: Stream) -> Stream:
        y = super().forward(x)
        return y * self.up(self.down(y))


class AXK2Block(DeepseekMoeBlock):
    def __init__(self, c: AXK2Config, i: int) -> None:
        super().__init__(c, i)
        self.attn_norm = GatedRMSNorm(c)
        if self.sparse:
            self.mlp_norm = GatedRMSNorm(c)


class AXK2ForCausalLM(DeepseekMoeForCausalLM):
    def __init__(self, c: AXK2Config) -> None:
        super().__init__(c, AXK2Block)


def weights(c: AXK2Config) -> WeightMap:
    heads, gate = c.num_attention_heads, (".W_{}", ".mlp.fc{1,2}")
    own = {
        "attn.{q_a,kv_b,o}": "self_attn.{}_proj",
        "attn.{q_b,g}": [Stored(f"self_attn.{n}_proj", groups=heads) for n in ("q_b", "q_gate")],
        "attn.kv_a": "self_attn.kv_a_proj_with_mqa",
        "attn.{q,kv}_norm": "self_attn.{}_a_layernorm",
        "attn_norm": "input_layernorm.norm",
        "attn_norm.{down,up}": ["input_layernorm" + name for name in gate],
        "mlp_norm.{down,up}": ["post_attention_layernorm" + name for name in gate],
    }
    base = weight_map(c, own | INDEXER)
    norms = {
        f"blocks.{i}.mlp_norm": f"model.layers.{i}.post_attention_layernorm"
        + ".norm" * c.has_experts(i)
        for i in range(c.num_hidden_layers)
    }
    block = {ours: theirs for ours, theirs in base.block.items() if ours != "mlp_norm"}
    return WeightMap(base.model | norms, blocks=base.blocks, block=block, ignore=base.ignore)


AXK2 = Architecture(
    entry_class=AXK2ForCausalLM,
    config=AXK2Config,
    weights=weights,
    model_type="axk2",
    examples=examples.AXK2,
)
