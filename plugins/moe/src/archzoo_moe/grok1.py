"""Grok-1, in both conversions: sandwich norms, soft-capped scores, no top-k renormalising."""

from typing import Literal

from archzoo import Architecture, CausalLM, Stored, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, Experts, Head, RMSNorm, Rotary, Router, Scoring
from archzoo_moe import decoder, examples


class Grok1Config(decoder.MoeConfig):
    vocab_size: int = 131072
    hidden_size: int = 6144
    intermediate_size: int = 32768
    num_hidden_layers: int = 64
    num_attention_heads: int = 48
    num_key_value_heads: int | None = 8
    num_experts: int = key(8, "num_local_experts")
    num_experts_per_tok: int = 2
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"  # all mean the tanh form
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    embedding_multiplier_scale: float = 78.38367176906169
    output_multiplier_scale: float = 0.5773502691896257
    attn_output_multiplier: float | None = None  # despite the name, the scale of the scores
    max_attn_value: float = key(30.0, "attn_logit_softcapping")
    # These mark Grok-2, which has used the same class name.
    residual_moe: Literal[False] = False
    router_logit_softcapping: Literal[0] | None = None
    final_logit_softcapping: Literal[0] | None = None

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
            scoring=Scoring(scale=self.attn_output_multiplier, soft_cap=self.max_attn_value),
        )

    def mlp(self, i: int) -> Experts:
        router = Router(self.hidden_size, self.num_experts, self.num_experts_per_tok)
        return Experts(self.hidden_size, self.intermediate_size, router, act="gelu_pytorch_tanh")


class Grok1Block(decoder.MoeBlock):
    def __init__(self, c: Grok1Config, i: int) -> None:
        super().__init__(c, i)
        self.attn_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        return h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class Grok1ModelForCausalLM(CausalLM):
    def __init__(self, c: Grok1Config) -> None:
        d, scale = c.hidden_size, c.output_multiplier_scale
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=c.embedding_multiplier_scale),
            blocks=[Grok1Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, scale=scale),
        )


def _gain(name: str) -> list[str | Stored]:
    return [name, Stored(name, weight=".scale")]


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": _gain("model.norm"), "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": _gain("pre_{attn,moe}_norm"),
        "{attn,mlp}_out_norm": _gain("post_{attn,moe}_norm"),
        "attn.{q,k,v,o}": ["self_attn.{}_proj", "attn.{}_proj"],
        "mlp.router": ["block_sparse_moe.gate", "moe_block.gate"],
        "mlp.{gate,up,down}": [
            "block_sparse_moe.experts.{e}.{w1,w3,w2}",
            "moe_block.experts.{e}.{linear,linear_v,linear_1}",
        ],
    },
)

GROK1 = Architecture(
    entry_class=Grok1ModelForCausalLM,
    config=Grok1Config,
    weights=WEIGHTS,
    model_type="grok-1",
    model_types=["mixtral"],
    class_names=["Grok1ForCausalLM"],
    examples=examples.GROK1,
    reference="archzoo_moe.references:Grok1",
)
