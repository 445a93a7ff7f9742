"""Inkling's language model: a position bias that each token sets, and short convolutions."""

from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from archzoo import Architecture, ByLayer, CausalLM, Module, Mtp, MtpLM, Stream, key
from archzoo.layers import (
    ColumnLinear,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    Heads,
    PagedAttention,
    RMSNorm,
    RowLinear,
    Scoring,
)
from archzoo_inkling import examples, weights
from archzoo_inkling.config import BaseConfig
from archzoo_inkling.layers import DistanceBias, ShortConv, SinkRouter


class InklingConfig(BaseConfig):
    unpadded_vocab_size: PositiveInt | None = None
    hidden_size: int = 6144
    num_hidden_layers: int = 66
    num_attention_heads: int = 64
    swa_num_attention_heads: int = 64
    swa_num_key_value_heads: int = 16
    sliding_window_size: PositiveInt = key(512, "sliding_window")
    max_position_embeddings: PositiveInt = key(131072, "model_max_length")
    mlp_layer_types: ByLayer[Literal["dense", "sparse"]] = None
    dense_mlp_idx: int = 0
    intermediate_size: int = 24576
    moe_intermediate_size: int = 3072
    dense_intermediate_size: int | None = None
    hidden_act: str = "silu"
    n_routed_experts: int = key(256, "num_local_experts")
    num_experts_per_tok: int = 6
    n_shared_experts: PositiveInt = 2
    route_scale: float = 8.0
    logits_mup_width_multiplier: PositiveFloat = key(24.0, "embedding_multiplier")
    shared_expert_sink: Literal[True] = True
    use_global_scale: Literal[True] = True
    final_logit_softcapping: None = None
    chain_hidden_post_norm: bool = key(False, "mtp_config.chain_hidden_post_norm")
    mtp_local_layer_ids: list[int] | None = key(None, "mtp_config.local_layer_ids")
    mtp_hidden_states_first: bool = True

    def widths(self) -> tuple[int, int]:
        """Of a dense MLP and of an expert. Published configs give the first a key of its own."""
        if self.dense_intermediate_size is None:
            return self.intermediate_size, self.moe_intermediate_size
        return self.dense_intermediate_size, self.intermediate_size

    def mlp(self, i: int) -> Module:
        (dense, sparse), types = self.widths(), self.mlp_layer_types
        is_dense = i < self.dense_mlp_idx if types is None else types[i] == "dense"
        return ScaledMLP(self, dense) if is_dense else InklingMoE(self, sparse)


class InklingAttention(Module):
    def __init__(self, c: InklingConfig, i: int) -> None:
        super().__init__()
        q, kv, r, window, extent = c.attention_sizes(i)
        parts = {"q": q.width, "k": kv.width, "v": kv.width, "r": r.width}
        self.qkvr = ColumnLinear(c.hidden_size, parts, heads=[q, kv, kv, r])
        self.k_conv, self.v_conv = (ShortConv(kv, c.conv_kernel_size) for _ in "kv")
        self.bias = DistanceBias(r, extent)
        self.log_scale = None if window or c.log_scaling_n_floor is None else c.log_scale
        self.heads = PagedAttention(
            q.count,
            q.size,
            kv_heads=kv.count,
            qk_norm=RMSNorm.per_head(c.rms_norm_eps),
            window=window,
            scoring=Scoring(scale=1 / q.size, query_scale=self.log_scale),
        )
        self.o = RowLinear(q.width, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        q, k, v, r = self.qkvr(x).split(*self.qkvr.parts.values())
        if self.log_scale is not None:
            r = r * self.log_scale(x.positions)[:, None]
        qkv = q.concat(self.k_conv(k), self.v_conv(v))
        return self.o(self.heads.attend(qkv, distance_bias=self.bias(r)))


class ScaledMLP(GatedMLP):
    def __init__(self, c: InklingConfig, width: int) -> None:
        super().__init__(c.hidden_size, width, act=c.hidden_act)
        self.scale = nn.Parameter(torch.empty(1))

    def forward(self, x: Stream) -> Stream:
        return super().forward(x) * self.scale


class InklingMoE(Module):
    def __init__(self, c: InklingConfig, width: int) -> None:
        super().__init__()
        d, act, routed, shared = c.hidden_size, c.hidden_act, c.n_routed_experts, c.n_shared_experts
        router = SinkRouter(d, routed, shared, c.num_experts_per_tok, c.route_scale)
        self.routed = Experts(d, width, router, act=act, count=routed)
        self.shared = Experts(d, width, None, act=act, count=shared)

    def forward(self, x: Stream) -> Stream:
        router = self.routed.router
        assert isinstance(router, SinkRouter)
        routing = router.route(logits := router.logits(x), x)
        return self.routed(x, routing) + self.shared(x, router.mix(logits, x, routing.ids))


class InklingBlock(Module):
    def __init__(self, c: InklingConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = InklingAttention(c, i)
        self.attn_conv = ShortConv(Heads(1, c.hidden_size), c.conv_kernel_size)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)
        self.mlp_conv = ShortConv(Heads(1, c.hidden_size), c.conv_kernel_size)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_conv(self.attn(self.attn_norm(h)))
        return h + self.mlp_conv(self.mlp(self.mlp_norm(h)))


class InklingForCausalLM(CausalLM):
    def __init__(self, c: InklingConfig) -> None:
        d, rows = c.hidden_size, c.vocab_size
        vocab = min(c.unpadded_vocab_size or rows, rows)
        super().__init__(
            embed=Embedding(rows, d),
            enter=RMSNorm(d, c.rms_norm_eps),
            blocks=[InklingBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, vocab, padded_to=rows, scale=1 / c.logits_mup_width_multiplier),
        )


class InklingMtp(MtpLM):
    """One dense block. It takes the embedding from before that one's norm."""

    def __init__(self, c: InklingConfig) -> None:
        kind = "hybrid_sliding" if 0 in (c.mtp_local_layer_ids or ()) else "hybrid"
        own = c.model_copy(update={"layer_types": [kind], "mlp_layer_types": ["dense"]})
        super().__init__(
            vocab=c.vocab_size,
            hidden=c.hidden_size,
            blocks=[InklingBlock(own, 0)],
            norm=lambda: RMSNorm(c.hidden_size, c.rms_norm_eps),
        )
        self.norm = self.norm if c.chain_hidden_post_norm else None
        self.order = -1 if c.mtp_hidden_states_first else 1

    def step(self, embedded: Stream, state: Stream) -> Stream:
        first, second = [self.embed_norm(embedded), self.state_norm(state)][:: self.order]
        h: Stream = self.blocks[0](self.proj(first.concat(second)))
        return h


INKLING = Architecture(
    entry_class=InklingForCausalLM,
    config=InklingConfig,
    weights=lambda c: weights.inkling(*c.widths()),
    model_type="inkling_text",
    model_types=["inkling_mm_model"],
    class_names=["InklingForConditionalGeneration"],
    examples=examples.INKLING,
    mtp=Mtp(entry_class=InklingMtp, weights=lambda c: weights.mtp(*c.widths())),
)
