"""The first QWen: Llama's blocks, with log-n attention and dynamic NTK past the trained length."""

import math
from typing import Literal

from pydantic import Field
from torch import Tensor

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary, Scoring
from archzoo_qwen import examples
from archzoo_qwen.ntk import SteppedNTK


class QWenConfig(Config):
    vocab_size: int = 151936
    hidden_size: int = key(4096, "n_embd")
    intermediate_size: int = key(22016, "ffn_hidden_size")  # of gate and up together
    num_hidden_layers: int = key(32, "n_layer")
    num_attention_heads: int = key(32, "n_head")
    kv_channels: int = Field(128, gt=0)
    max_position_embeddings: int = key(8192, "n_positions")
    seq_length: int = Field(8192, gt=1, lt=2**31)
    rotary_emb_base: float = Field(10000.0, gt=0)
    rotary_pct: float = Field(1.0, gt=0, le=1)
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True
    no_bias: bool = True
    layer_norm_epsilon: float = 1e-6
    tie_word_embeddings: bool = False
    apply_residual_connection_post_layernorm: Literal[False] = False

    def logn(self, positions: Tensor) -> Tensor:
        return (positions.log1p() / math.log(self.seq_length)).clamp(min=1)


class QWenBlock(Module):
    def __init__(self, c: QWenConfig) -> None:
        super().__init__()
        rope, width = RopeSpec(theta=c.rotary_emb_base), int(c.kv_channels * c.rotary_pct)
        ntk = SteppedNTK(rope, width, c.seq_length) if c.use_dynamic_ntk else None
        self.attn_norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            head_dim=c.kv_channels,
            bias=True,
            out_bias=not c.no_bias,
            rotary=ntk or Rotary(rope, width=width),
            scoring=Scoring(query_scale=c.logn if c.use_logn_attn else None),
        )
        self.mlp_norm = RMSNorm(c.hidden_size, c.layer_norm_epsilon)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size // 2, bias=not c.no_bias)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class QWenLMHeadModel(CausalLM):
    def __init__(self, c: QWenConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[QWenBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "transformer.wte", "norm": "transformer.ln_f", "head": "lm_head"},
    blocks="transformer.h.{i}",
    block={
        "{attn,mlp}_norm": "ln_{1,2}",
        "attn.{q,k,v}": "attn.c_attn",
        "attn.o": "attn.c_proj",
        "mlp.{gate,up,down}": "mlp.{w2,w1,c_proj}",
    },
)

QWEN = Architecture(
    entry_class=QWenLMHeadModel,
    config=QWenConfig,
    weights=WEIGHTS,
    model_type="qwen",
    examples=examples.QWEN,
    reference="archzoo_qwen.references:qwen",
)
