"""Beam: gated attention, sandwich norms, and a stream that is the scaled sum of its branches."""

import math
from typing import Any, ClassVar

from torch import Tensor

from archzoo import Architecture, CausalLM, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, Head, RMSNorm, Scoring
from archzoo_beam import examples
from archzoo_deepseek.decoder import ATTENTION, ListedMoeConfig, weight_map
from archzoo_deepseek.sandwich import SandwichBlock
from archzoo_llama.gated import HeadGatedAttention
from archzoo_llama.layer_rope import LayerRopeConfig


def query_scale(positions: Tensor) -> Tensor:
    """For the layers without RoPE."""
    return (1 + (positions + 1) / 2048) ** 0.1


class BeamConfig(ListedMoeConfig, LayerRopeConfig):
    assumed_rope: ClassVar[dict[str, Any]] = {"sliding_attention": {}, "full_attention": None}

    vocab_size: int = 151936
    hidden_size: int = 5120
    intermediate_size: int = 20480
    moe_intermediate_size: int = 2560
    num_hidden_layers: int = 52
    first_k_dense_replace: int = 3
    num_attention_heads: int = 48
    num_key_value_heads: int = 8
    head_dim: int = 128
    attention_bias: bool = False
    sliding_window: int | None = 512
    n_routed_experts: int = key(256, "num_experts")
    n_group: int = 8
    topk_group: int = 4
    routed_scaling_factor: float = 2.5
    final_logit_softcapping: float | None = 30.0
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-6

    def slides(self, i: int) -> bool:
        return (i + 1) % 6 != 0 and i != self.num_hidden_layers - 1

    def attention(self, i: int) -> Attention:
        rotary = self.rotary(i)
        return HeadGatedAttention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            per_head=False,
            gate_bias=True,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=rotary,
            window=self.window(i),
            scoring=Scoring(query_scale=query_scale if rotary is None else None),
        )

    def shared_width(self) -> None:
        return None


def joined(h: Stream, branch: Stream, terms: int) -> Stream:
    """The stream stays the sum of its terms, over the root of their number."""
    return math.sqrt(1 - 1 / terms) * h + branch / math.sqrt(terms)


class BeamBlock(SandwichBlock):
    def __init__(self, c: BeamConfig, i: int) -> None:
        super().__init__(c, i)
        self.terms = 2 * i + 1

    def forward(self, h: Stream) -> Stream:
        h = joined(h, self.attn_out_norm(self.attn(self.attn_norm(h))), self.terms + 1)
        (branch,) = self.feed_forward(self.mlp_norm(h))
        return joined(h, self.mlp_out_norm(branch), self.terms + 2)


class BeamForCausalLM(CausalLM):
    def __init__(self, c: BeamConfig) -> None:
        d, cap = c.hidden_size, c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            blocks=[BeamBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


def weights(c: BeamConfig) -> WeightMap:
    own = {
        "attn.{gate,gating.bias}": "self_attn.gate_{proj,bias}",
        "{attn,mlp}_out_norm": "post_{attention,feedforward}_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
    }
    return weight_map(c, ATTENTION | own)


BEAM = Architecture(
    entry_class=BeamForCausalLM,
    config=BeamConfig,
    weights=weights,
    model_type="beam",
    examples=examples.BEAM,
)
