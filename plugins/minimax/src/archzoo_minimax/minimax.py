"""MiniMax-Text-01 and M1: Mixtral's experts, lightning attention, and post-norm weighted adds."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, ByLayer, CausalLM, Module, Stored, Stream, WeightMap
from archzoo.layers import Attention, Embedding, Head, Heads, RMSNorm, Rotary
from archzoo_minimax import examples
from archzoo_minimax.lightning import LightningAttention
from archzoo_moe import mixtral


class MiniMaxConfig(mixtral.MixtralConfig):
    num_attention_heads: PositiveInt = 32
    layer_types: ByLayer[Literal["full_attention", "linear_attention"]] = None
    rotary_dim: PositiveInt | None = None
    full_attn_alpha_factor: float = 1.0
    full_attn_beta_factor: float = 1.0
    linear_attn_alpha_factor: float = 1.0
    linear_attn_beta_factor: float = 1.0
    mlp_alpha_factor: float = 1.0
    mlp_beta_factor: float = 1.0
    # Published configs state these; transformers assumes these values.
    postnorm: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    def is_linear(self, i: int) -> bool:
        return self.layer_types[i] == "linear_attention" if self.layer_types else i % 2 == 1

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope, width=self.rotary_dim),
            window=self.sliding_window,
        )

    def lightning(self, i: int) -> Module:
        d, heads = self.hidden_size, self.num_attention_heads
        rate = 1 - i / (self.num_hidden_layers - 1 + 1e-5) + 1e-5
        return LightningAttention(
            d, Heads(heads, self.head_dim or d // heads), rate, self.hidden_act
        )


class MiniMaxBlock(Module):
    def __init__(self, c: MiniMaxConfig, i: int) -> None:
        super().__init__()
        linear = c.is_linear(i)
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = c.lightning(i) if linear else c.attention(i)
        self.attn_alpha = c.linear_attn_alpha_factor if linear else c.full_attn_alpha_factor
        self.attn_beta = c.linear_attn_beta_factor if linear else c.full_attn_beta_factor
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)
        self.mlp_alpha, self.mlp_beta = c.mlp_alpha_factor, c.mlp_beta_factor

    def forward(self, h: Stream) -> Stream:
        h = self.attn_norm(h)
        h = self.mlp_norm(self.attn_alpha * h + self.attn_beta * self.attn(h))
        return self.mlp_alpha * h + self.mlp_beta * self.mlp(h)


class MiniMaxForCausalLM(CausalLM):
    def __init__(self, c: MiniMaxConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[MiniMaxBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: MiniMaxConfig) -> WeightMap:
    return WeightMap(
        mixtral.WEIGHTS.model,
        blocks="model.layers.{i}",
        block={
            **mixtral.WEIGHTS.block,
            "attn.{query,key,value}": Stored("self_attn.qkv_proj", groups=c.num_attention_heads),
            "attn.{norm,gate,out}": "self_attn.{norm,output_gate,out_proj}",
        },
        ignore=["*.self_attn.slope_rate", "*.self_attn.*_decay"],  # they follow from the config
    )


MINIMAX = Architecture(
    entry_class=MiniMaxForCausalLM,
    config=MiniMaxConfig,
    weights=weights,
    model_type="minimax",
    examples=examples.MINIMAX,
    reference="archzoo_minimax.references:with_decays",
)
