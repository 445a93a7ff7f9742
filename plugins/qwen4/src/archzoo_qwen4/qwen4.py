"""Qwen4's dense language model: Qwen3.5 with several residual streams and sparse attention."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator

from archzoo import Architecture, ByLayer, CausalLM, Module, Mtp, Stream, WeightMap, key
from archzoo.layers import (
    CausalConv,
    ColumnLinear,
    Embedding,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    RotaryTable,
    TokenCache,
)
from archzoo_deepseek.indexer import LightningIndexer, Rotate
from archzoo_deepseek.wide_mtp import WideMtp
from archzoo_qwen3next import hybrid, moe
from archzoo_qwen3next.qwen3_5 import PROJECTIONS, TEXT_ROPE
from archzoo_qwen4 import examples
from archzoo_qwen4.streams import GatedResidual, Reader, StreamNorm

LayerType = Literal["linear_attention", "indexed_attention", "full_attention"]


class Qwen4Config(hybrid.HybridConfig):
    section = "text_config"

    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_hidden_layers: int = 40
    layer_types: ByLayer[LayerType] = None  # type: ignore[assignment]
    mtp_layer_types: list[LayerType] | None = key(None, "mtp.layer_types")
    output_gate_type: Literal["silu", "sigmoid"] | None = None  # type: ignore[assignment]
    hc_count: int = Field(4, ge=2, le=64)
    hc_lowrank: PositiveInt = 320
    indexer_n_heads: PositiveInt | None = 16
    indexer_kv_heads: Literal[1] | None = 1
    indexer_head_dim: PositiveInt | None = 256
    indexer_budget: PositiveInt | None = 2048
    indexer_compress_ratio: Annotated[int, Field(ge=1, le=16)] | None = 4
    rope: Annotated[RopeSpec, TEXT_ROPE] = RopeSpec(partial=1)

    def has_attention(self, i: int) -> bool:
        types = self.layer_types
        return super().has_attention(i) if types is None else types[i] != "linear_attention"

    def indexer(self) -> Module | None:
        heads, size, budget, ratio = self._indexer_sizes()
        return QsaIndexer(self, heads, size, budget, ratio) if heads else None

    def ngrams(self, i: int) -> Module | None:
        return None

    def stream_sizes(self) -> tuple[int, int, int, float]:
        return self.hc_count, self.hidden_size, self.hc_lowrank, self.rms_norm_eps

    def _indexer_sizes(self) -> list[int]:
        names = "n_heads", "head_dim", "budget", "compress_ratio"
        return [getattr(self, f"indexer_{name}") or 0 for name in names]

    @model_validator(mode="after")
    def _check_gate_and_indexer(self) -> Self:
        if (self.output_gate_type or self.hidden_act) not in ("silu", "sigmoid"):
            raise ValueError(f"hidden_act={self.hidden_act!r} needs an output_gate_type")
        *_, budget, ratio = sizes = self._indexer_sizes()
        if any(sizes) and not (all(sizes) and budget % ratio == 0):
            raise ValueError(
                "indexer_n_heads, indexer_head_dim, indexer_budget and indexer_compress_ratio "
                "must all be given, and the ratio must divide the budget"
            )
        return self


class RunningMean(CausalConv):
    def __init__(self, width: int, tokens: int) -> None:
        super().__init__(width, tokens)
        del self.weight
        self.register_buffer("weight", torch.full((width, 1, tokens), 1 / tokens))


class QsaIndexer(Module):
    """Scores groups of `ratio` tokens by their mean key, rotated as the group's first token is."""

    def __init__(self, c: Qwen4Config, heads: int, size: int, budget: int, ratio: int) -> None:
        super().__init__()
        self.qk = ColumnLinear(c.hidden_size, {"q": heads * size, "k": size})
        self.mean = RunningMean(size, ratio) if ratio > 1 else None
        self.rotate_q, self.rotate_k = (
            Rotate(
                RotaryTable(Rotary(c.rope), c.head_dim, delay=delay),
                size,
                norm=RMSNorm(size, c.rms_norm_eps, offset=1),
            )
            for delay in (0, ratio - 1)
        )
        self.keys = TokenCache(size, every=ratio)
        self.choose = LightningIndexer(budget // ratio, heads, size, block=ratio)

    def forward(self, x: Stream) -> Stream:
        q, k = self.qk(x).split(*self.qk.parts.values())
        keys = self.keys(self.rotate_k(k if self.mean is None else self.mean(k)))
        return self.choose(self.rotate_q(q), keys)


class Qwen4Block(Module):
    def __init__(self, c: Qwen4Config, i: int) -> None:
        super().__init__()
        gate, attends = c.output_gate_type or c.hidden_act, c.has_attention(i)
        self.ngrams = c.ngrams(i)
        self.attn_residual = GatedResidual(*c.stream_sizes())
        self.attn = hybrid.GatedAttention(c, c.indexer()) if attends else None
        self.delta = None if attends else hybrid.delta_net(c, gate)
        self.mlp_residual = GatedResidual(*c.stream_sizes())
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        mixer = self.attn or self.delta
        assert mixer is not None
        h = h if self.ngrams is None else h + self.ngrams(h)
        return self.mlp_residual.around(self.mlp, self.attn_residual.around(mixer, h))


class Qwen4ForCausalLM(CausalLM):
    def __init__(self, c: Qwen4Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Qwen4Block(c, i) for i in range(c.num_hidden_layers)],
            streams=c.hc_count,
            leave=Reader(*c.stream_sizes()),
            norm=None,
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


class Qwen4Mtp(WideMtp):
    def __init__(self, c: Qwen4Config) -> None:
        kinds = c.mtp_layer_types or ["indexed_attention"]
        own = c.model_copy(update={"layer_types": kinds, "ple_layer_ids": None})
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            streams=c.hc_count,
            block=Qwen4Block(own, 0),
            embed_norm=RMSNorm(c.hidden_size, c.rms_norm_eps, offset=1),
            state_norm=StreamNorm(c.hc_count, c.hidden_size, c.rms_norm_eps),
            norm=Reader(*c.stream_sizes()),
        )


def weights(c: Qwen4Config, more: Mapping[str, Any] | None = None) -> WeightMap:
    ours = "{norm,down,up,inject}"
    theirs = "{hc_norm,input_mix_weight_down,input_mix_weight_up,block_inject_weight}"
    own = {f"{p}_residual.{ours}": f"{p}_hyper_connection.{theirs}" for p in ("attn", "mlp")}
    own["attn.indexer.{q,k}"] = "self_attn.indexer.index_qk_proj"
    own["attn.indexer.rotate_{q,k}.norm"] = "self_attn.indexer.{}_layernorm"
    base = hybrid.weight_map(c, {**PROJECTIONS, **own, **(more or {})})
    model = base.model | {f"leave.{ours}": f"model.hyper_connection_mixer.{theirs}"}
    return WeightMap(model, blocks=base.blocks, block=base.block, ignore=base.ignore)


def mtp_weights(c: Qwen4Config) -> WeightMap:
    mixer = "mtp.hyper_connection_mixer.{hc_norm,input_mix_weight_down,input_mix_weight_up}"
    names = {
        "{embed,state}_norm": "mtp.pre_fc_norm_{embedding,hidden}",
        "{embed,state}_proj": "mtp.fc_{embedding,hidden}",
        "norm.{norm,down,up}": mixer,
    }
    block = weights(c, moe.WEIGHTS).block
    return WeightMap(names, blocks="mtp.layers.{i}", block=block, ignore=["mtp.layers.[1-9]*"])


MTP = Mtp(entry_class=Qwen4Mtp, weights=mtp_weights)
QWEN4 = Architecture(
    entry_class=Qwen4ForCausalLM,
    config=Qwen4Config,
    weights=weights,
    model_type="qwen4_text",
    model_types=["qwen4"],
    class_names=["Qwen4ForConditionalGeneration"],
    examples=examples.QWEN4,
    mtp=MTP,
)
