"""Inkling 2's language model: each sub-layer attends to the sums of earlier groups of blocks."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from archzoo import Architecture, Carry, CausalLM, Module, Stream, Unsupported, key
from archzoo.layers import (
    Activation,
    ColumnLinear,
    Embedding,
    Experts,
    Head,
    Heads,
    PagedAttention,
    RMSNorm,
    RowLinear,
    Scoring,
    SigmoidRouter,
)
from archzoo_inkling import examples, weights
from archzoo_inkling.config import BaseConfig
from archzoo_inkling.layers import DepthAttention, DistanceBias, L2Clip, ShortConv


class Inkling2Config(BaseConfig):
    unpadded_vocab_size: PositiveInt = 200058
    hidden_size: int = 4608
    num_hidden_layers: int = 48
    num_attention_heads: int = 48
    swa_num_attention_heads: int = 48
    swa_num_key_value_heads: int = 8
    sliding_window_size: PositiveInt = key(1024, "sliding_window")
    max_position_embeddings: PositiveInt = key(1048576, "model_max_length")
    log_scaling_n_floor: PositiveInt = 128000
    qk_l2_clip_threshold: PositiveFloat = 22.627416997969522
    rel_l2_clip_threshold: PositiveFloat = 8.0
    n_layers_per_attn_res_block: PositiveInt = 6
    moe_intermediate_size: int = key(2304, "intermediate_size")
    n_routed_experts: int = key(384, "num_local_experts")
    num_experts_per_tok: int = 8
    route_scale: float = key(8.0, "routed_scaling_factor")
    mlp_gate_softcap: PositiveFloat = 4.0
    mlp_up_softcap: PositiveFloat = 25.0
    final_logit_softcapping: PositiveFloat = 30.0
    scoring_func: Literal["sigmoid"] = "sigmoid"
    n_shared_experts: Literal[0] = 0
    use_value_norm_no_gamma: Literal[True] = True
    attn_res_normalize_values: Literal[True] = True

    def saved(self, blocks: int) -> int:
        """How many sums this many blocks have put aside. The first is the embedding."""
        return -(-blocks // self.n_layers_per_attn_res_block)

    def blocks(self, sums: Carry) -> list[Module]:
        return [Inkling2Block(self, sums, i) for i in range(self.num_hidden_layers)]

    def conv(self, heads: Heads, dynamic: bool = False) -> ShortConv:
        terms = max(self.conv_kernel_size, 0) * (1 + dynamic) + 1
        return ShortConv(heads, self.conv_kernel_size, terms**-0.5, dynamic)


class Convolved(Module):
    """Keys or values. In a block without a window, each token adds taps of its own."""

    def __init__(self, c: Inkling2Config, heads: Heads, dynamic: bool) -> None:
        super().__init__()
        self.conv = c.conv(heads, dynamic)
        parts = {"proj": heads} | (
            {"taps": Heads(heads.count, c.conv_kernel_size)} if dynamic else {}
        )
        widths = {name: part.width for name, part in parts.items()}
        self.linear = ColumnLinear(c.hidden_size, widths, heads=list(parts.values()))

    def forward(self, x: Stream) -> Stream:
        return self.conv(self.linear(x))


class Inkling2Attention(Module):
    def __init__(self, c: Inkling2Config, i: int) -> None:
        super().__init__()
        q, kv, r, window, extent = c.attention_sizes(i)
        parts = {"q": q.width, "r": r.width, "sinks": q.count}
        self.queries = ColumnLinear(c.hidden_size, parts, heads=[q, r, Heads(q.count)])
        self.gate = ColumnLinear(c.hidden_size, q.width, act="sigmoid", heads=[q])
        self.k, self.v = (Convolved(c, kv, dynamic=window is None) for _ in "kv")
        self.q_clip = L2Clip(q, c.qk_l2_clip_threshold, scaled=True)
        self.k_clip = L2Clip(kv, c.qk_l2_clip_threshold, scaled=False)
        self.r_clip = L2Clip(r, c.rel_l2_clip_threshold, scaled=True)
        self.bias, self.log_scale = DistanceBias(r, extent), None if window else c.log_scale
        self.heads = PagedAttention(
            q.count,
            q.size,
            kv_heads=kv.count,
            window=window,
            v_norm_eps=c.rms_norm_eps,
            scoring=Scoring(query_scale=self.log_scale),
        )
        self.o = RowLinear(q.width, c.hidden_size)

    def forward(self, x: Stream, for_keys: Stream, for_values: Stream) -> Stream:
        q, r, sinks = self.queries(x).split(*self.queries.parts.values())
        r = self.r_clip(r)
        if self.log_scale is not None:
            r = r * self.log_scale(x.positions)[:, None]
        qkv = self.q_clip(q).concat(self.k_clip(self.k(for_keys)), self.v(for_values))
        y = self.heads.attend(qkv, distance_bias=self.bias(r), sinks=sinks)
        return self.o(y * self.gate(x))


class Inkling2Block(Module):
    """The stream is the sum of a group of blocks so far. A group's first block puts it aside."""

    def __init__(self, c: Inkling2Config, sums: Carry, i: int) -> None:
        super().__init__()
        d, inputs = c.hidden_size, 1 if c.slides(i) else 3
        self.sums, self.saved, self.begins = sums, c.saved(i), c.saved(i) < c.saved(i + 1)
        self.attn_input = DepthAttention(d, self.saved, inputs) if i else None
        self.attn_norms = nn.ModuleList(RMSNorm(d, c.rms_norm_eps) for _ in range(inputs))
        self.attn, self.attn_conv = Inkling2Attention(c, i), c.conv(Heads(1, d))
        self.mlp_input = DepthAttention(d, c.saved(i + 1))
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        experts, top_k = c.n_routed_experts, c.num_experts_per_tok
        router = SigmoidRouter(d, experts, top_k, normalize=True, scale=c.route_scale)
        act = Activation("silu", soft_caps=(c.mlp_gate_softcap, c.mlp_up_softcap))
        self.mlp = Experts(d, c.moe_intermediate_size, router, act=act)
        self.mlp_conv = c.conv(Heads(1, d))

    def forward(self, h: Stream, edits: Sequence[Callable[[Stream], Stream]] = ()) -> Stream:
        """`edits` are for the inputs of the queries, the keys, the values and the MLP."""
        d, count = h.shape[1], len(self.attn_norms)
        inputs = [h] * count
        if self.attn_input is not None:
            inputs = self.attn_input(h, self.sums.get(h)).split(*[d] * count)
        inputs = [edit(x) for edit, x in zip(edits[:3], cycle(inputs))] or inputs
        normed = [norm(x) for norm, x in zip(cycle(self.attn_norms), inputs)]
        for_queries, for_keys, for_values = normed if len(normed) == 3 else normed * 3
        y = self.attn_conv(self.attn(for_queries, for_keys, for_values))
        if self.begins:
            earlier = [self.sums.get(h).tensor()[:, : self.saved * d]] if self.saved else []
            rest = h.tensor().new_zeros(h.shape[0], self.sums.width - (self.saved + 1) * d)
            self.sums.put(h.like(torch.cat([*earlier, h.tensor(), rest], 1)))
        h = y if self.begins else h + y
        x = self.mlp_input(h, self.sums.get(h))
        return h + self.mlp_conv(self.mlp(self.mlp_norm(edits[3](x) if edits else x)))


class FinalInput(Module):
    def __init__(self, c: Inkling2Config, sums: Carry) -> None:
        super().__init__()
        self.sums, self.mix = sums, DepthAttention(c.hidden_size, c.saved(c.num_hidden_layers))

    def forward(self, h: Stream) -> Stream:
        return self.mix(h, self.sums.get(h))


class Inkling2ForCausalLM(CausalLM):
    def __init__(self, c: Inkling2Config) -> None:
        d, rows, cap = c.hidden_size, c.vocab_size, c.final_logit_softcapping
        if c.unpadded_vocab_size > rows:
            raise Unsupported(f"unpadded_vocab_size={c.unpadded_vocab_size} is past vocab_size")
        sums = Carry(c.saved(c.num_hidden_layers) * d)
        super().__init__(
            embed=Embedding(rows, d),
            enter=RMSNorm(d, c.rms_norm_eps),
            blocks=c.blocks(sums),
            leave=FinalInput(c, sums),
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.unpadded_vocab_size, padded_to=rows, soft_cap=cap),
        )


INKLING2 = Architecture(
    entry_class=Inkling2ForCausalLM,
    config=Inkling2Config,
    weights=lambda c: weights.inkling2(c, c.moe_intermediate_size, c.unpadded_vocab_size),
    model_type="inkling2_text",
    model_types=["inkling2"],
    class_names=["Inkling2ForConditionalGeneration"],
    examples=examples.INKLING2,
)
