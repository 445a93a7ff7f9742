"""OPT: GPT-2's blocks, with norms before or after, and positions that begin at the third row."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import nn

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, ColumnLinear, Embedding, Head, Heads, LayerNorm
from archzoo_opt import examples


class OPTConfig(Config):
    vocab_size: int = 50272
    hidden_size: int = 768
    word_embed_proj_dim: PositiveInt | None = None
    ffn_dim: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    activation_function: str = "relu"
    enable_bias: bool = True
    do_layer_norm_before: bool = True
    remove_final_layer_norm: bool = key(False, "_remove_final_layer_norm")
    layer_norm_elementwise_affine: Literal[True] = True
    tie_word_embeddings: bool = True

    def projects(self) -> bool:
        return self.word_embed_proj_dim not in (None, self.hidden_size)

    def final_norm(self) -> LayerNorm | None:
        normed = self.do_layer_norm_before and not self.remove_final_layer_norm
        return LayerNorm(self.hidden_size, 1e-5) if normed else None


class OffsetPositions(Module):
    """Adds a row of a learned table, whose first two rows no position uses."""

    def __init__(self, positions: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(positions + 2, hidden, device="meta"))
        self.max_positions = positions

    def forward(self, h: Stream) -> Stream:
        return h + h.like(F.embedding(h.positions, self.weight[2:]))


class ProjectIn(ColumnLinear):
    """For an embedding of another width than the stream's. The positions have the stream's."""

    def __init__(self, c: OPTConfig, width: int) -> None:
        super().__init__(width, c.hidden_size, heads=[Heads(1, c.hidden_size)])
        self.positions = OffsetPositions(c.max_position_embeddings, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        return self.positions(super().forward(x))


class ProjectOut(ColumnLinear):
    def __init__(self, c: OPTConfig, width: int) -> None:
        super().__init__(c.hidden_size, width, heads=[Heads(1, width)])
        self.norm = c.final_norm()

    def forward(self, x: Stream) -> Stream:
        return super().forward(x if self.norm is None else self.norm(x))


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
        width, positions = c.word_embed_proj_dim or c.hidden_size, c.max_position_embeddings
        super().__init__(
            embed=Embedding(c.vocab_size, width),
            enter=ProjectIn(c, width) if c.projects() else OffsetPositions(positions, width),
            blocks=[OPTBlock(c) for _ in range(c.num_hidden_layers)],
            leave=ProjectOut(c, width) if c.projects() else None,
            norm=None if c.projects() else c.final_norm(),
            head=Head(width, c.vocab_size, tied=c.tie_word_embeddings),
        )


BLOCK = {
    "{attn,mlp}_norm": "{self_attn,final}_layer_norm",
    "attn.{q,k,v,o}": "self_attn.{q,k,v,out}_proj",
    "mlp.{up,down}": "fc{1,2}",
}


def weights(c: OPTConfig) -> WeightMap:
    positions, norm = ("enter.positions", "leave.norm") if c.projects() else ("enter", "norm")
    model = {
        "embed": "model.decoder.embed_tokens",
        positions: "model.decoder.embed_positions",
        norm: "model.decoder.final_layer_norm",
        "head": "lm_head",
    }
    if c.projects():
        model["{enter,leave}"] = "model.decoder.project_{in,out}"
    return WeightMap(model, blocks="model.decoder.layers.{i}", block=BLOCK)


OPT = Architecture(
    entry_class=OPTForCausalLM,
    config=OPTConfig,
    weights=weights,
    model_type="opt",
    examples=examples.OPT,
)
