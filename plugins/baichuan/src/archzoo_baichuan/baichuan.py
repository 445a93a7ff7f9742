"""Baichuan 1 and 2: Llama's blocks. The 13B models have ALiBi, and version 2 a normalised head."""

from typing import Literal

import torch.nn.functional as F

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary, Scoring
from archzoo_baichuan import alibi, examples


class BaichuanConfig(Config):
    vocab_size: int = 64000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    hidden_act: str = "silu"
    max_position_embeddings: int = key(4096, "max_position_embeddings", "model_max_length")
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: Literal[False] = False
    rope: RopeSpec = RopeSpec()
    # No published key states these two. Unless they are given, they follow from the keys below.
    position_embedding: Literal["ROPE", "ALIBI"] | None = None
    norm_head: bool | None = None
    rotary_positions: int | None = key(None, "max_position_embeddings")  # which 13B configs lack
    z_loss_weight: float | None = None  # which only version 2 saves

    def has_alibi(self) -> bool:
        if self.position_embedding is not None:
            return self.position_embedding == "ALIBI"
        if self.hidden_size in (4096, 5120):
            return self.hidden_size == 5120
        return self.rotary_positions is None

    def has_norm_head(self) -> bool:
        if self.norm_head is not None:
            return self.norm_head
        return self.vocab_size >= 125696 or self.z_loss_weight is not None


class BaichuanBlock(Module):
    def __init__(self, c: BaichuanConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        if c.has_alibi():
            self.attn = Attention(d, heads, scoring=Scoring(slopes=alibi.slopes(heads)))
        else:
            self.attn = Attention(d, heads, rotary=Rotary(c.rope))
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class BaichuanForCausalLM(CausalLM):
    def __init__(self, c: BaichuanConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[BaichuanBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size),
        )


def weights(c: BaichuanConfig) -> WeightMap:
    head = Stored("lm_head", transform=F.normalize if c.has_norm_head() else None)
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": head},
        blocks="model.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": "self_attn.W_pack",
            "attn.o": "self_attn.o_proj",
            "mlp.{gate,up,down}": "mlp.{}_proj",
        },
    )


BAICHUAN = Architecture(
    entry_class=BaichuanForCausalLM,
    config=BaichuanConfig,
    weights=weights,
    model_type="baichuan",
    class_names=["BaiChuanForCausalLM"],
    examples=examples.BAICHUAN,
    reference="archzoo_baichuan.references:baichuan",
)
