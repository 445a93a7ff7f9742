"""xLSTM: pre-norm blocks of a matrix LSTM and a gated MLP."""

from typing import Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import nn

from archzoo import Architecture, CausalLM, Config, Module, Stream, Unsupported, WeightMap, key
from archzoo.layers import ColumnLinear, Embedding, GatedMLP, Head, Heads, RMSNorm, RowLinear
from archzoo_xlstm import examples
from archzoo_xlstm.mlstm import MatrixMemory


class xLSTMConfig(Config):
    vocab_size: int = 50304
    hidden_size: int = key(4096, "hidden_size", "embedding_dim")
    embedding_dim: int | None = None
    num_hidden_layers: int = 32
    num_blocks: PositiveInt | None = None
    num_heads: PositiveInt = 8
    qk_dim_factor: PositiveFloat = 0.5
    v_dim_factor: PositiveFloat = 1.0
    ffn_proj_factor: PositiveFloat = 2.667
    ffn_round_up_to_multiple_of: PositiveInt = 64
    use_bias: bool = False
    norm_eps: float = 1e-6
    eps: NonNegativeFloat = 1e-6
    gate_soft_cap: PositiveFloat = 15.0
    output_logit_soft_cap: float = 30.0
    weight_mode: Literal["single", "fused"] = "single"
    add_out_norm: Literal[True] = True
    inference_state_dtype: Literal["float32"] = "float32"

    @model_validator(mode="after")
    def _one_width(self) -> Self:
        if self.embedding_dim not in (None, self.hidden_size):
            raise ValueError("embedding_dim must equal hidden_size")
        return self

    def heads(self, factor: str) -> Heads:
        width = int(self.hidden_size * getattr(self, factor))
        if width % self.num_heads:
            raise Unsupported(f"{factor} gives {width} values, which num_heads does not divide")
        return Heads(self.num_heads, width // self.num_heads)

    def mlp_width(self) -> int:
        step = self.ffn_round_up_to_multiple_of
        return int((self.hidden_size * self.ffn_proj_factor + step - 1) // step * step)

    def norm(self) -> Module:
        return (ShiftedRMSNorm if self.use_bias else RMSNorm)(self.hidden_size, self.norm_eps)


class ShiftedRMSNorm(RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)
        self.shift = nn.Parameter(torch.empty(size))

    def forward(self, x: Stream) -> Stream:
        return super().forward(x) + self.shift


class MatrixLSTM(Module):
    def __init__(self, c: xLSTMConfig) -> None:
        super().__init__()
        d, keys, values = c.hidden_size, c.heads("qk_dim_factor"), c.heads("v_dim_factor")
        parts = {"q": keys.width, "k": keys.width, "v": values.width, "ogate": values.width}
        gates, each = dict.fromkeys(("igate", "fgate"), c.num_heads), Heads(c.num_heads)
        self.qkvo = ColumnLinear(d, parts, bias=c.use_bias, heads=[keys, keys, values, values])
        self.gates = ColumnLinear(d, gates, bias=True, heads=[each, each])
        self.memory = MatrixMemory(keys, values, c.gate_soft_cap, c.eps, c.norm_eps, c.use_bias)
        self.out = RowLinear(values.width, d, bias=c.use_bias)

    def forward(self, x: Stream) -> Stream:
        return self.out(self.memory(self.qkvo(x), self.gates(x)))


class xLSTMBlock(Module):
    def __init__(self, c: xLSTMConfig) -> None:
        super().__init__()
        self.lstm_norm = c.norm()
        self.lstm = MatrixLSTM(c)
        self.mlp_norm = c.norm()
        self.mlp = GatedMLP(c.hidden_size, c.mlp_width(), bias=c.use_bias)

    def forward(self, h: Stream) -> Stream:
        h = h + self.lstm(self.lstm_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class xLSTMForCausalLM(CausalLM):
    def __init__(self, c: xLSTMConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[xLSTMBlock(c) for _ in range(c.num_blocks or c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.norm_eps),
            head=Head(c.hidden_size, c.vocab_size, soft_cap=c.output_logit_soft_cap),
        )


def weights(c: xLSTMConfig) -> WeightMap:
    def layouts(single: str, fused: str) -> list[str]:
        return [fused, single] if c.weight_mode == "fused" else [single, fused]

    return WeightMap(
        {"embed": "backbone.embeddings", "norm": "backbone.out_norm", "head": "lm_head"},
        blocks="backbone.blocks.{i}",
        block={
            "lstm_norm.{weight,shift}": "norm_mlstm.{weight,bias}",
            "lstm.{q,k,v,ogate}": layouts(
                "mlstm_layer.{q,k,v,ogate_preact}", "mlstm_layer.qkv_opreact"
            ),
            "lstm.{igate,fgate}": layouts("mlstm_layer.{}_preact", "mlstm_layer.ifgate_preact"),
            "lstm.{memory,out}": "mlstm_layer.{multihead_norm,out_proj}",
            "mlp_norm.{weight,shift}": "norm_ffn.{weight,bias}",
            "mlp.{gate,up}": layouts("ffn.{proj_up_gate,proj_up}", "ffn.proj_up_gate_z"),
            "mlp.down": "ffn.proj_down",
        },
    )


XLSTM = Architecture(
    entry_class=xLSTMForCausalLM,
    config=xLSTMConfig,
    weights=weights,
    model_type="xlstm",
    examples=examples.XLSTM,
    reference="archzoo_xlstm.references:unfused",
)
