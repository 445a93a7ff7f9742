"""OPT: GPT-2's blocks, with norms before or after, and positions that begin at the third row."""

from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import nn

from archzoo import Architecture, CausalLM, Config, Module, Stream, Unsupported, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm
from archzoo_opt import examples


class OPTConfig(Config):
    vocab_size: int = 50272
    hidden_size: int = 768
    word_embed_proj_dim: int | None = None
    ffn_dim: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    activation_function: str = "relu"
    enable_bias: bool = True
    do_layer_norm_before: bool = True
    remove_final_layer_norm: bool = key(False, "_remove_final_layer_norm")
    layer_norm_elementwise_affine: Literal[True] = True
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.word_embed_proj_dim not in (None, self.hidden_size):
            raise Unsupported(
                f"config.json: word_embed_proj_dim={self.word_embed_proj_dim}: an embedding "
                "whose width is not hidden_size, as in OPT-350M, is not supported"
            )
        return self


class OffsetPositions(Module):
    """Adds a row of a learned table, whose first two rows no position uses."""

    def __init__(self, positions: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(positions + 2, hidden, device="meta"))
        self.max_positions = positions

    def forward(self, h: Stream) -> Stream:
        return h + h.like(F.embedding(h.positions, self.weight[2:]))


class OPTBlock(Module):
    def __init__(self, c: OPTConfig) -> None:
        super().__init__()
        d, self.pre_norm = c.hidden_size, c.do_layer_norm_before
        self.attn_norm = LayerNorm(d, 1e-5)
        self.attn = Attention(d, c.num_attention_heads, bias=c.enable_bias)
        self.mlp_norm = LayerNorm(d, 1e-5)
        self.mlp = MLP(d, c.ffn_dim, act=c.activation_function, bias=c.enable_bias)

    def forward(self, h: Stream) -> Stream:
        if self.pre_norm:
            h = h + self.attn(self.attn_norm(h))
            return h + self.mlp(self.mlp_norm(h))
        h = self.attn_norm(h + self.attn(h))
        return self.mlp_norm(h + self.mlp(h))


class OPTForCausalLM(CausalLM):
    def __init__(self, c: OPTConfig) -> None:
        d, normed = c.hidden_size, c.do_layer_norm_before and not c.remove_final_layer_norm
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            enter=OffsetPositions(c.max_position_embeddings, d),
            blocks=[OPTBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(d, 1e-5) if normed else None,
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {
        "{embed,enter}": "model.decoder.embed_{tokens,positions}",
        "norm": "model.decoder.final_layer_norm",
        "head": "lm_head",
    },
    blocks="model.decoder.layers.{i}",
    block={
        "{attn,mlp}_norm": "{self_attn,final}_layer_norm",
        "attn.{q,k,v,o}": "self_attn.{q,k,v,out}_proj",
        "mlp.{up,down}": "fc{1,2}",
    },
)

OPT = Architecture(
    entry_class=OPTForCausalLM,
    config=OPTConfig,
    weights=WEIGHTS,
    model_type="opt",
    examples=examples.OPT,
)
