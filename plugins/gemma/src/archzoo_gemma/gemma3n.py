"""Gemma 3n's language model: AltUp, a low-rank branch, sparse gates, and per-layer embeddings."""

from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from archzoo import (
    Architecture,
    ByLayer,
    Carry,
    CausalLM,
    Module,
    Stream,
    TokenIds,
    Unsupported,
    WeightMap,
    WindowedConfig,
)
from archzoo.layers import (
    Attention,
    ColumnLinear,
    Embedding,
    GatedMLP,
    Head,
    RMSNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
    RowLinear,
    Scoring,
)
from archzoo_gemma import examples, gemma2
from archzoo_gemma.altup import AltUp, Average, Spread

FULL = RopeKeys(layer_type="full_attention")
SLIDING = RopeKeys(theta="rope_local_base_freq", scaling=None, layer_type="sliding_attention")


class Gemma3nTextConfig(WindowedConfig):
    section = "text_config"

    vocab_size: int = 262400
    hidden_size: int = 2048
    intermediate_size: int | list[int] = 16384
    num_hidden_layers: int = 35
    num_attention_heads: int = 8
    num_key_value_heads: int = 2
    head_dim: int = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    activation_sparsity_pattern: ByLayer[Annotated[float, Field(ge=0, lt=1)]] = None
    attention_bias: bool = False
    sliding_window: int = 512
    num_kv_shared_layers: NonNegativeInt = 15
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: PositiveInt = 256
    laurel_rank: int = 64
    altup_num_inputs: int = Field(4, ge=2, le=16)
    altup_active_idx: Literal[0] = 0
    altup_correct_scale: bool = True
    final_logit_softcapping: float | None = 30.0
    use_bidirectional_attention: Literal[False] | None = None
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec(theta=1e6)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec()

    def slides(self, i: int) -> bool:
        return (i + 1) % 5 != 0

    def attention(self, i: int, earlier: Sequence[Attention]) -> Attention:
        """The last `num_kv_shared_layers` read the KV of the last other layer of their type."""
        window, source = self.window(i), None
        first = self.num_hidden_layers - self.num_kv_shared_layers
        if i >= first:
            alike = [layer for layer in earlier[: max(first, 0)] if layer.window == window]
            if not alike:
                raise Unsupported("num_kv_shared_layers leaves one of the layer_types no source")
            source = alike[-1]
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            v_norm_eps=self.rms_norm_eps,
            rotary=Rotary(self.sliding_rope if window else self.full_rope),
            window=window,
            scoring=Scoring(scale=1.0),
            kv_from=source,
        )

    def mlp(self, i: int) -> Module:
        sizes, pattern = self.intermediate_size, self.activation_sparsity_pattern
        if isinstance(sizes, list) and len(sizes) != self.num_hidden_layers:
            raise Unsupported("intermediate_size needs an entry for each of num_hidden_layers")
        width = sizes[i] if isinstance(sizes, list) else sizes
        sparsity = pattern[i] if pattern else 0.95 * (i < 10 < self.num_hidden_layers)
        if sparsity:
            return SparseGateMLP(self.hidden_size, width, NormalDist().inv_cdf(sparsity))
        return GatedMLP(self.hidden_size, width, act=self.hidden_activation)


class SparseGateMLP(Module):
    """A gate counts only by how far it is past the mean plus some standard deviations."""

    def __init__(self, hidden: int, width: int, deviations: float) -> None:
        super().__init__()
        self.gate, self.up = ColumnLinear(hidden, width), ColumnLinear(hidden, width)
        self.down, self.deviations = RowLinear(width, hidden), deviations

    def forward(self, x: Stream) -> Stream:
        gate = self.gate(x).tensor().float()
        spread, mean = torch.std_mean(gate, 1, correction=0, keepdim=True)
        excess = (gate - mean - self.deviations * spread).relu()
        return self.down(self.up(x) * F.gelu(excess, approximate="tanh"))


class PerLayerInputs(Module):
    """As Gemma 4's, but the tokens past its table take the first row."""

    def __init__(self, c: Gemma3nTextConfig) -> None:
        super().__init__()
        self.size = c.hidden_size_per_layer_input
        self.ids, self.carry = TokenIds(), Carry(c.num_hidden_layers * self.size)
        self.table = nn.Parameter(
            torch.empty(c.vocab_size_per_layer_input, self.carry.width, device="meta")
        )
        self.project = ColumnLinear(c.hidden_size, self.carry.width)
        self.norm = RMSNorm(self.size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        ids, projected = self.ids(h).tensor(), (self.project(h) * h.shape[1] ** -0.5).tensor()
        rows = F.embedding(ids * (ids < len(self.table)), self.table) * self.size**0.5
        normed = self.norm(h.like(projected.view(-1, self.size))).tensor()
        self.carry.put(h.like((rows + normed.view_as(rows)) * 0.5**0.5))
        return h


class Gemma3nBlock(Module):
    def __init__(self, c: Gemma3nTextConfig, i: int, attn: Attention, carry: Carry) -> None:
        super().__init__()
        d, size = c.hidden_size, c.hidden_size_per_layer_input
        norm = partial(RMSNorm, d, c.rms_norm_eps)
        self.spread = None if i else Spread(d, c.altup_num_inputs)
        self.altup, self.scaled = (
            AltUp(d, c.altup_num_inputs, c.rms_norm_eps),
            c.altup_correct_scale,
        )
        self.attn_norm, self.attn, self.attn_out_norm = norm(), attn, norm()
        self.low, self.high = ColumnLinear(d, c.laurel_rank), ColumnLinear(c.laurel_rank, d)
        self.laurel_norm = norm()
        self.mlp_norm, self.mlp, self.mlp_out_norm = norm(), c.mlp(i), norm()
        self.carry, self.columns = carry, slice(i * size, (i + 1) * size)
        self.own_gate = ColumnLinear(d, size, act=c.hidden_activation)
        self.own_up, self.own_norm = ColumnLinear(size, d), norm()

    def forward(self, streams: Stream) -> Stream:
        predicted = self.altup.predict(streams if self.spread is None else self.spread(streams))
        h = streams.like(predicted[:, 0])
        x = self.attn_norm(h)
        h = h + self.attn_out_norm(self.attn(x)) + x + self.laurel_norm(self.high(self.low(x)))
        h = h * 0.5**0.5
        h = h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))
        corrected = self.altup.correct(predicted, h)
        first = corrected[:, 0] * self.altup.output_scale if self.scaled else corrected[:, 0]
        own = self.own_gate(h.like(first)) * self.carry.get(h).tensor()[:, self.columns]
        corrected[:, 1:] += self.own_norm(self.own_up(own)).tensor()[:, None]
        return streams.like(corrected.flatten(1))


class Gemma3nForCausalLM(CausalLM):
    def __init__(self, c: Gemma3nTextConfig) -> None:
        d, cap, enter = c.hidden_size, c.final_logit_softcapping, PerLayerInputs(c)
        layers: list[Attention] = []
        for i in range(c.num_hidden_layers):
            layers.append(c.attention(i, layers))
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5),
            enter=enter,
            blocks=[Gemma3nBlock(c, i, attn, enter.carry) for i, attn in enumerate(layers)],
            streams=c.altup_num_inputs,
            leave=Average(d, c.altup_num_inputs),
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


def weights(c: Gemma3nTextConfig) -> WeightMap:
    others, shared = (
        range(c.altup_num_inputs - 1),
        range(c.num_hidden_layers - c.num_kv_shared_layers, c.num_hidden_layers),
    )
    return WeightMap(
        {
            **gemma2.WEIGHTS.model,
            "enter.table": "model.embed_tokens_per_layer.weight",
            "enter.{project,norm}": "model.per_layer_{model_projection,projection_norm}",
            **{f"blocks.0.spread.each.{n}": f"model.altup_projections.{n}" for n in others},
            **{f"leave.each.{n}": f"model.altup_unembed_projections.{n}" for n in others},
        },
        blocks="model.layers.{i}",
        block={
            **gemma2.WEIGHTS.block,
            "altup.router_norm": "altup.router_norm",
            "altup.router": "altup.modality_router.weight",
            "altup.{prediction,correction}": "altup.{}_coefs.weight",
            "altup.output_scale": "altup.correct_output_scale",
            "{low,high,laurel_norm}": "laurel.{linear_left,linear_right,post_laurel_norm}",
            "own_{gate,up}": "per_layer_{input_gate,projection}",
            "own_norm": "post_per_layer_input_norm",
        },
        ignore=[
            "*audio_tower.*",
            "*embed_audio.*",
            "*embed_vision.*",
            *(f"model.layers.{i}.self_attn.[kv]_*" for i in shared),
        ],
    )


GEMMA3N_TEXT = Architecture(
    entry_class=Gemma3nForCausalLM,
    config=Gemma3nTextConfig,
    weights=weights,
    model_type="gemma3n_text",
    examples=examples.GEMMA3N_TEXT,
    model_types=["gemma3n"],
    class_names=["Gemma3nForConditionalGeneration"],
)
