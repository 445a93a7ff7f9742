"""DBRX: LayerNorms, clipped QKV, and an MoE whose routing weights have a p-norm of one."""

from typing import Literal

from pydantic import PositiveFloat
from torch import Tensor

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import (
    Attention,
    Embedding,
    Experts,
    Head,
    LayerNorm,
    RopeSpec,
    Rotary,
    Router,
    Routing,
)
from archzoo_moe import examples

EPS = 1e-5


class DbrxConfig(Config):
    vocab_size: int = 32000
    hidden_size: int = key(2048, "hidden_size", "d_model")
    num_hidden_layers: int = key(24, "num_hidden_layers", "n_layers")
    num_attention_heads: int = key(16, "num_attention_heads", "n_heads")
    max_position_embeddings: int = key(2048, "max_position_embeddings", "max_seq_len")
    kv_n_heads: int = key(1, "attn_config.kv_n_heads")
    clip_qkv: float | None = key(None, "attn_config.clip_qkv")
    published_theta: PositiveFloat | None = key(None, "attn_config.rope_theta")
    ffn_hidden_size: int = key(3584, "ffn_config.ffn_hidden_size")
    ffn_act_fn: str = key("silu", "ffn_config.ffn_act_fn.name")
    moe_num_experts: int = key(4, "ffn_config.moe_num_experts")
    moe_top_k: int = key(1, "ffn_config.moe_top_k")
    p_norm: PositiveFloat | None = key(1.0, "ffn_config.moe_normalize_expert_weights")
    tie_word_embeddings: Literal[False] = False
    rope: RopeSpec = RopeSpec()

    def rotary(self) -> Rotary:
        # transformers 5 ignores the published RoPE base, and saves its own default beside it.
        if self.published_theta is None or self.rope.theta != RopeSpec().theta:
            return Rotary(self.rope)
        return Rotary(self.rope.model_copy(update={"theta": self.published_theta}))


class DbrxRouter(Router):
    def __init__(self, c: DbrxConfig) -> None:
        super().__init__(c.hidden_size, c.moe_num_experts, c.moe_top_k, normalize=c.p_norm == 1)
        self.p_norm = c.p_norm

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        ids, weights = super().choose(logits, x)
        if self.p_norm not in (None, 1):
            weights = weights / weights.norm(self.p_norm, dim=-1, keepdim=True)
        return Routing(ids, weights)


class DbrxBlock(Module):
    def __init__(self, c: DbrxConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        self.attn_norm = LayerNorm(d, EPS, bias=False)
        self.attn = Attention(d, heads, kv_heads=c.kv_n_heads, clip=c.clip_qkv, rotary=c.rotary())
        self.mlp_norm = LayerNorm(d, EPS, bias=False)
        self.mlp = Experts(d, c.ffn_hidden_size, DbrxRouter(c), act=c.ffn_act_fn)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class DbrxForCausalLM(CausalLM):
    def __init__(self, c: DbrxConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[DbrxBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, EPS, bias=False),
            head=Head(c.hidden_size, c.vocab_size),
        )


WEIGHTS = WeightMap(
    {"embed": "transformer.wte", "norm": "transformer.norm_f", "head": "lm_head"},
    blocks="transformer.blocks.{i}",
    block={
        "{attn,mlp}_norm": "norm_attn_norm.norm_{1,2}",
        "attn.{q,k,v}": "norm_attn_norm.attn.Wqkv",
        "attn.o": "norm_attn_norm.attn.out_proj",
        "mlp.router": "ffn.router.layer",
        "mlp.{gate,up}": Stored("ffn.experts.mlp.{w1,v1}", weight="", flat=True),
        "mlp.down": Stored("ffn.experts.mlp.w2", weight="", flat=True, transposed=True),
    },
)

DBRX = Architecture(
    entry_class=DbrxForCausalLM,
    config=DbrxConfig,
    weights=WEIGHTS,
    model_type="dbrx",
    examples=examples.DBRX,
    reference="archzoo_moe.references:native",
)
