"""DiffLlama: Llama whose heads come in pairs, and give the difference of their two attentions."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from archzoo import Architecture, Module, Stream, Unsupported, WeightMap
from archzoo.layers import ColumnLinear, PagedAttention, Rotary, RowLinear
from archzoo_diffllama import examples
from archzoo_llama import llama


class DifferentialAttention(Module):
    """Head `i` pairs with head `i + heads / 2`. Both read the values of both."""

    def __init__(self, c: "DiffLlamaConfig", i: int) -> None:
        super().__init__()
        d, heads, bias = c.hidden_size, c.num_attention_heads, c.attention_bias
        kv_heads, size = c.num_key_value_heads or heads, c.head_dim or d // heads
        if kv_heads % 2:
            raise Unsupported(f"num_key_value_heads must be even, not {kv_heads}")
        self.qk = ColumnLinear(d, {"q": heads * size, "k": kv_heads * size}, bias=bias)
        self.v = ColumnLinear(d, kv_heads * size, bias=bias)
        self.core = PagedAttention(
            heads, size, kv_heads=kv_heads, value_dim=2 * size, rotary=Rotary(c.rope)
        )
        self.o = RowLinear(heads * size, d, bias=bias)
        self.q1, self.k1, self.q2, self.k2 = (nn.Parameter(torch.empty(size)) for _ in range(4))
        self.start, self.eps = 0.8 - 0.6 * math.exp(-0.3 * i), c.rms_norm_eps

    def forward(self, x: Stream) -> Stream:
        size = self.core.head_dim
        pairs = self.v(x).tensor().unflatten(1, (2, -1, size)).transpose(1, 2).flatten(1)
        y = self.core(x.like(torch.cat([self.qk(x).tensor(), pairs, pairs], 1)))
        first, second = y.tensor().float().unflatten(1, (2, -1, 2 * size)).unbind(1)
        q1, k1, q2, k2 = (vector.float() for vector in (self.q1, self.k1, self.q2, self.k2))
        share = (q1 * k1).sum().exp() - (q2 * k2).sum().exp() + self.start
        difference = F.rms_norm(first - share * second, [2 * size], eps=self.eps)
        return self.o(x.like((1 - self.start) * difference.flatten(1)))


class DiffLlamaConfig(llama.LlamaConfig):
    hidden_size: int = 2048
    intermediate_size: int = 8192
    num_hidden_layers: int = 16
    rms_norm_eps: float = 1e-5

    def attention(self, i: int) -> Module:
        return DifferentialAttention(self, i)


class DiffLlamaForCausalLM(llama.LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**llama.WEIGHTS.block, "attn.{q1,k1,q2,k2}": "self_attn.lambda_{}"},
)

DIFFLLAMA = Architecture(
    entry_class=DiffLlamaForCausalLM,
    config=DiffLlamaConfig,
    weights=WEIGHTS,
    model_type="diffllama",
    examples=examples.DIFFLLAMA,
)
