"""JetMoE: experts in the MLP, and also in attention's query and output projections."""

import torch
from pydantic import Field
from torch import nn

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import (
    ColumnLinear,
    Embedding,
    Experts,
    Head,
    Heads,
    PagedAttention,
    RMSNorm,
    RopeSpec,
    Rotary,
    Router,
)
from archzoo_jetmoe import examples
from archzoo_jetmoe.routed import MAX_EXPERTS, RoutedLinear

BLOCK_EPS = 1e-6
"""`rms_norm_eps` is only the final norm's."""


class JetMoeConfig(Config):
    vocab_size: int = 32000
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 12
    num_key_value_heads: int = 16
    kv_channels: int = key(128, "head_dim")
    num_local_experts: int = Field(8, le=MAX_EXPERTS)
    num_experts_per_tok: int = 2
    activation_function: str = "silu"
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    rope: RopeSpec = RopeSpec()

    def router(self) -> Router:
        sizes = self.hidden_size, self.num_local_experts, self.num_experts_per_tok
        return Router(*sizes, normalize=True)


class JetMoeAttention(Module):
    """Each of a token's experts gives it one query for each KV head."""

    def __init__(self, c: JetMoeConfig) -> None:
        super().__init__()
        d, kv = c.hidden_size, Heads(c.num_key_value_heads, c.kv_channels)
        self.router, self.size = c.router(), kv.size
        self.q = RoutedLinear(c.num_local_experts, d, kv.width)
        self.kv = ColumnLinear(d, {"k": kv.width, "v": kv.width}, heads=[kv, kv])
        heads = kv.count * c.num_experts_per_tok
        self.heads = PagedAttention(heads, kv.size, kv_heads=kv.count, rotary=Rotary(c.rope))
        self.o = RoutedLinear(c.num_local_experts, kv.width, d)
        self.bias = nn.Parameter(torch.empty(d))

    def forward(self, x: Stream) -> Stream:
        ids, weights = self.router.route(self.router.logits(x), x)
        experts = x.like(ids)
        q = self.regrouped(self.q(x, experts), self.router.top_k)
        y = self.regrouped(self.heads(q.concat(self.kv(x))), self.heads.kv_heads)
        outputs = self.o(y, experts).tensor().unflatten(1, (self.router.top_k, -1))
        return x.like((outputs * weights[..., None]).sum(1) + self.bias)

    def regrouped(self, x: Stream, groups: int) -> Stream:
        """From heads that are grouped by expert to those grouped by KV head, or back."""
        return x.like(x.tensor().unflatten(1, (groups, -1, self.size)).transpose(1, 2).flatten(1))


class JetMoeMLP(Experts):
    def __init__(self, c: JetMoeConfig) -> None:
        super().__init__(c.hidden_size, c.intermediate_size, c.router(), act=c.activation_function)
        self.bias = nn.Parameter(torch.empty(c.hidden_size))

    def forward(self, x: Stream) -> Stream:  # type: ignore[override]
        return super().forward(x) + self.bias


class JetMoeBlock(Module):
    def __init__(self, c: JetMoeConfig) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, BLOCK_EPS)
        self.attn = JetMoeAttention(c)
        self.mlp_norm = RMSNorm(c.hidden_size, BLOCK_EPS)
        self.mlp = JetMoeMLP(c)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class JetMoeForCausalLM(CausalLM):
    def __init__(self, c: JetMoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[JetMoeBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,post_attention}_layernorm",
        "attn.{router,q,o,bias}": (
            "self_attention.experts.{router.layer,input_linear,output_linear,bias}"
        ),
        "attn.{k,v}": "self_attention.kv_proj",
        "mlp.{router,down,bias}": "mlp.{router.layer,output_linear,bias}",
        "mlp.{gate,up}": "mlp.input_linear",
    },
)

JETMOE = Architecture(
    entry_class=JetMoeForCausalLM,
    config=JetMoeConfig,
    weights=WEIGHTS,
    model_type="jetmoe",
    examples=examples.JETMOE,
)
