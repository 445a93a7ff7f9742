"""Muse Spark's language model: Glimmer with gated adds, and experts whose outputs are normed."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from archzoo import Architecture, ByLayer, Module, Op, Stored, Stream, WeightMap
from archzoo.layers import (
    ColumnLinear,
    Experts,
    GatedMLP,
    Heads,
    RMSNorm,
    Routing,
    RowLinear,
    Sharding,
    SigmoidRouter,
)
from archzoo_llama.gated import GatedAttention
from archzoo_muse import examples, muse_glimmer

MIN_KEPT = 1e-3
"""Of the square of the stream's share in an add."""


class MuseSparkConfig(muse_glimmer.MuseGlimmerConfig):
    hidden_size: int = 8192
    intermediate_size: int = 16384
    moe_intermediate_size: int = 4096
    moe_hidden_size: int = 4096
    num_hidden_layers: int = 62
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    num_attention_heads: int = 128
    num_key_value_heads: int = 16
    head_dim: PositiveInt = 64
    hidden_act: str = "silu"
    num_local_experts: int = 256
    num_experts_per_tok: int = 8
    routed_scaling_factor: float = 1.0
    residual_gate_temperature: PositiveFloat = 0.3
    qk_scale_factor: PositiveFloat = 5.4730064863875
    output_multiplier: float = 0.1767766952966369
    max_position_embeddings: int = 1048576
    tie_word_embeddings: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _base_unless_stated(cls, raw: Any) -> Any:
        """With no RoPE table, transformers ignores `rope_theta`."""
        if raw.get("rope_parameters") is not None or raw.get("rope_scaling"):
            return raw
        return raw | {"rope_parameters": {"rope_theta": 5e5}}


def _normed(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    """In fp32. The gain, less one, comes before the norm."""
    x = x.float() if gain is None else x * (1 + gain.float())
    return F.rms_norm(x, x.shape[-1:], eps=eps)


class EachHeadNorm(Op):
    def __init__(self, heads: Heads, eps: float) -> None:
        super().__init__()
        self.size, self.eps = heads.size, eps
        self.sharding = Sharding(inputs=[[heads]], output=[heads])

    def reference(self, *tensors: Tensor) -> Tensor:
        return _normed(tensors[0].unflatten(1, (-1, self.size)), self.eps).flatten(1)


class MuseSparkAttention(GatedAttention):
    def __init__(self, hidden: int, heads: int, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        assert self.q_norm is not None
        self.o_norm = EachHeadNorm(Heads(heads, self.head_dim), self.q_norm.eps)

    def forward(self, x: Stream) -> Stream:
        return self.o(self.o_norm(self.attend(self.qkv(x))) * self.gate(x))


class MuseSparkRouter(SigmoidRouter):
    def __init__(self, c: MuseSparkConfig) -> None:
        sizes = c.hidden_size, c.num_local_experts, c.num_experts_per_tok
        super().__init__(*sizes, normalize=True, scale=c.routed_scaling_factor)
        self.multiplier = c.output_multiplier

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        return super().choose(logits * self.multiplier, x)


class NormedExperts(Module):
    """They work in a narrower space. Each choice runs as a row of its own, to be normed."""

    def __init__(self, c: MuseSparkConfig) -> None:
        super().__init__()
        d, inner, count = c.hidden_size, c.moe_hidden_size, c.num_local_experts
        self.router, self.eps = MuseSparkRouter(c), c.post_norm_eps
        self.narrow, self.norm = ColumnLinear(d, inner), RMSNorm(inner, c.rms_norm_eps, offset=1)
        self.experts = Experts(inner, c.moe_intermediate_size, None, count=count, act=c.hidden_act)
        self.gain, self.widen = nn.Parameter(torch.empty(inner)), RowLinear(inner, d)

    def forward(self, x: Stream) -> Stream:
        ids, weights = self.router.route(self.router.logits(x), x)
        inputs = self.norm(self.narrow(x)).tensor()
        rows = x.like(inputs[:, None].expand(-1, self.router.top_k, -1).flatten(0, 1))
        alone = Routing(ids.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        outputs = self.experts(rows, alone).tensor().unflatten(0, ids.shape)
        return self.widen(
            x.like((_normed(outputs, self.eps, self.gain) * weights[..., None]).sum(1))
        )


class GatedAdd(Op):
    """`s * norm(branch) + sqrt(1 - s * s) * h`, where `s` is `sigmoid(gate / temperature)`."""

    keep_fp32 = ("gate",)

    def __init__(self, c: MuseSparkConfig, gain: bool) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(c.hidden_size))
        self.gain = nn.Parameter(torch.empty(c.hidden_size)) if gain else None
        self.temperature, self.eps = c.residual_gate_temperature, c.post_norm_eps

    def reference(self, *tensors: Tensor) -> Tensor:
        (h, branch), logit = tensors, self.gate / self.temperature
        share = logit.sigmoid()
        kept = ((1 + share) * (-logit).sigmoid()).clamp(min=MIN_KEPT).sqrt()
        return share * _normed(branch, self.eps, self.gain) + kept * h


class MuseSparkBlock(Module):
    def __init__(self, c: MuseSparkConfig, i: int) -> None:
        super().__init__()
        d, dense = c.hidden_size, c.mlp_layer_types and c.mlp_layer_types[i] == "dense"
        self.attn_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.attn, self.attn_add = c.attention(i, MuseSparkAttention), GatedAdd(c, gain=False)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_act) if dense else NormedExperts(c)
        self.mlp_add = GatedAdd(c, gain=True)

    def forward(self, h: Stream) -> Stream:
        h = self.attn_add(h, self.attn(self.attn_norm(h)))
        return self.mlp_add(h, self.mlp(self.mlp_norm(h)))


class MuseSparkForCausalLM(muse_glimmer.MuseGlimmerForCausalLM):
    def __init__(self, c: MuseSparkConfig) -> None:
        super().__init__(c, MuseSparkBlock)


WEIGHTS = WeightMap(
    muse_glimmer.WEIGHTS.model,
    blocks=muse_glimmer.WEIGHTS.blocks,
    block={
        **muse_glimmer.WEIGHTS.block,
        "{attn,mlp}_add.gate": "post_{attention,feedforward}_residual_gate.gate",
        "mlp_add.gain": "post_feedforward_layernorm.weight",
        "mlp.router.{weight,selection_bias}": "mlp.gate.{weight,e_score_correction_bias}",
        "mlp.{narrow,norm,widen}": "mlp.{pre_expert_proj,pre_expert_norm,post_expert_proj}",
        "mlp.experts.{gate,up}": Stored("mlp.experts.gate_up_proj", weight=""),
        "mlp.experts.down": Stored("mlp.experts.down_proj", weight=""),
        "mlp.gain": "mlp.experts.post_expert_norm.weight",
    },
    ignore=muse_glimmer.WEIGHTS.ignore,
)

MUSE_SPARK = Architecture(
    entry_class=MuseSparkForCausalLM,
    config=MuseSparkConfig,
    weights=WEIGHTS,
    model_type="muse_spark_text",
    model_types=["muse_spark"],
    class_names=["MuseSparkForConditionalGeneration"],
    examples=examples.MUSE_SPARK,
)
