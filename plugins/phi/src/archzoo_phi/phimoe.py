"""Phi-3.5-MoE: Mixtral with LayerNorms, SparseMixer's routing, and LongRoPE with two gains."""

from typing import Annotated, Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from archzoo import Architecture, CausalLM, Stream, Unsupported, WeightMap, key
from archzoo.layers import (
    Attention,
    Embedding,
    Experts,
    Head,
    LayerNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
    Router,
    Routing,
)
from archzoo_llama.llama import LlamaBlock, LlamaConfig
from archzoo_moe import mixtral
from archzoo_phi import examples

_GAINS = "short_mscale", "long_mscale"


class SparseMixer(Router):
    """The best expert, then the best of the rest. Each is weighed against those close to it."""

    def __init__(self, hidden: int, experts: int, jitter: float) -> None:
        super().__init__(hidden, experts, 2)
        self.margin = 2 * jitter

    def choose(self, logits: Tensor, x: Stream) -> Routing:
        best, ids = logits.topk(2)
        rivals = torch.stack([logits, logits.scatter(1, ids[:, :1], -torch.inf)], 1)
        gaps = best[..., None] - logits[:, None]
        far = gaps / torch.maximum(logits.abs()[:, None], best[..., None]) > self.margin
        shares = rivals.masked_fill(far, -torch.inf).softmax(-1)
        return Routing(ids, shares.gather(2, ids[..., None])[..., 0])


class TwoGainRotary(Rotary):
    def __init__(self, spec: RopeSpec, short: float, long: float) -> None:
        super().__init__(spec, recompute=True)
        self.gains = short, long

    def gain(self, positions: Tensor, prompt_lengths: Tensor) -> Tensor:
        short = torch.maximum(prompt_lengths, positions + 1) <= (self.spec.original_length or 0)
        return torch.where(short, *self.gains)


class PhimoeConfig(LlamaConfig):
    vocab_size: int = 32064
    intermediate_size: int = 6400
    num_key_value_heads: int = 8
    num_local_experts: int = 16
    num_experts_per_tok: Literal[2] = 2
    router_jitter_noise: NonNegativeFloat = 0.01
    sliding_window: int | None = None
    lm_head_bias: bool = False
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    rope: Annotated[RopeSpec, RopeKeys(inert=_GAINS)] = RopeSpec(theta=1e6)
    short_gain: float = key(1.0, "rope_scaling.short_mscale", "rope_parameters.short_mscale")
    long_gain: float = key(1.0, "rope_scaling.long_mscale", "rope_parameters.long_mscale")

    def attention(self, i: int) -> Attention:
        if self.rope.kind not in ("default", "longrope"):
            raise Unsupported(f"rope_type={self.rope.kind!r}: this family scales only by LongRoPE")
        scaled = TwoGainRotary(self.rope, self.short_gain, self.long_gain)
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            rotary=scaled if self.rope.kind == "longrope" else Rotary(self.rope),
            window=self.sliding_window,
        )

    def mlp(self, i: int) -> Experts:
        router = SparseMixer(self.hidden_size, self.num_local_experts, self.router_jitter_noise)
        return Experts(self.hidden_size, self.intermediate_size, router, act=self.hidden_act)

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.rms_norm_eps)


class PhimoeForCausalLM(CausalLM):
    def __init__(self, c: PhimoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[LlamaBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings, bias=c.lm_head_bias),
        )


WEIGHTS = WeightMap(
    mixtral.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**mixtral.WEIGHTS.block, "mlp.router": ["block_sparse_moe.gate", "mlp.router"]},
)

PHIMOE = Architecture(
    entry_class=PhimoeForCausalLM,
    config=PhimoeConfig,
    weights=WEIGHTS,
    model_type="phimoe",
    examples=examples.PHIMOE,
    class_names=["PhiMoEForCausalLM"],
    reference="archzoo_phi.references:native",
)
