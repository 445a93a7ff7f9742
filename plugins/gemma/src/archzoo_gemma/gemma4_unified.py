"""Gemma 4 Unified's language model: wider heads on full layers, normed values, and shared KV."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import NonNegativeInt, model_validator
from torch import nn

from archzoo import Architecture, ArchzooError, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import (
    Attention,
    Embedding,
    GatedMLP,
    Head,
    RMSNorm,
    RopeKeys,
    RopeSpec,
    Rotary,
    Scoring,
)
from archzoo_gemma import examples, gemma2

FULL = RopeKeys(layer_type="full_attention", theta=None, scaling=None)
SLIDING = RopeKeys(layer_type="sliding_attention", theta=None, scaling=None)
ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
TOWERS = "audio_tower", "embed_audio", "embed_vision", "vision_embedder"


class Gemma4UnifiedConfig(WindowedConfig):
    section = "text_config"
    per_layer = ("head_dim", "num_key_value_heads")

    vocab_size: int = 262144
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 30
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    num_global_key_value_heads: int | None = None
    head_dim: int = 256
    global_head_dim: int = 512
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 262144
    sliding_window: int = 1024
    attention_bias: bool = False
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: Literal["vision"] | None = "vision"  # text stays causal
    rope_scaling: None = None
    rope: Annotated[RopeSpec, FULL] = RopeSpec(kind="proportional", partial=1)
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec()

    def slides(self, i: int) -> bool:
        return (i + 1) % 6 != 0

    def window(self, i: int) -> int | None:
        """The last block sees everything, whatever `layer_types` says."""
        return None if i == self.num_hidden_layers - 1 else super().window(i)

    def kv_source(self, i: int) -> int | None:
        """The block whose KV block `i` reads: the last one of its type that stores any."""
        if i < (storing := self.num_hidden_layers - self.num_kv_shared_layers):
            return None
        for j in reversed(range(storing)):
            if self.window(j) == self.window(i):
                return j
        raise ArchzooError(
            f"num_kv_shared_layers={self.num_kv_shared_layers} leaves block {i} no earlier block "
            "of its layer type to take keys and values from"
        )

    def attention(self, i: int, kv_from: Attention | None) -> Attention:
        window, own = self.window(i), self.layer(i)
        kv_heads, head_dim = own.num_key_value_heads, own.head_dim
        if window is None and not self.has_per_layer_config:
            head_dim = self.global_head_dim
            if self.attention_k_eq_v and self.num_global_key_value_heads is not None:
                kv_heads = self.num_global_key_value_heads
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            v_norm_eps=self.rms_norm_eps,
            k_as_v=self.attention_k_eq_v and window is None,
            kv_from=kv_from,
            rotary=Rotary(self.rope if window is None else self.sliding_rope),
            window=window,
            scoring=Scoring(scale=1.0),
        )

    @model_validator(mode="before")
    @classmethod
    def _a_rope_for_each_layer_type(cls, raw: Any) -> Any:
        if (tables := raw.get("rope_parameters")) is None:
            tables = ROPES
        if not isinstance(tables, dict) or not all(
            isinstance(table, dict) and {"rope_type", "rope_theta"} <= table.keys()
            for table in map(tables.get, ROPES)
        ):
            raise ValueError(f"rope_parameters needs a rope_type and a rope_theta in {[*ROPES]}")
        return raw | {"rope_parameters": tables}

    @model_validator(mode="after")
    def _partial_only_if_proportional(self) -> Self:
        if self.rope.partial != 1 and self.rope.kind != "proportional":
            raise ValueError("partial_rotary_factor needs rope_type='proportional'")
        return self


class Gemma4UnifiedBlock(Module):
    def __init__(self, c: Gemma4UnifiedConfig, attn: Attention, i: int) -> None:
        super().__init__()
        wide = c.use_double_wide_mlp and c.kv_source(i) is not None
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = attn
        self.attn_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        width = c.intermediate_size * (2 if wide else 1)
        self.mlp = GatedMLP(c.hidden_size, width, act=c.hidden_activation)
        self.mlp_out_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.scale = nn.Parameter(torch.empty(1))

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        return (h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))) * self.scale


class Gemma4UnifiedForCausalLM(CausalLM):
    def __init__(
        self,
        c: Gemma4UnifiedConfig,
        block: Callable[[Any, Attention, int], Module] = Gemma4UnifiedBlock,
        enter: Module | None = None,
    ) -> None:
        layers: list[Attention] = []
        for i in range(c.num_hidden_layers):
            source = c.kv_source(i)
            layers.append(c.attention(i, None if source is None else layers[source]))
        d, cap = c.hidden_size, c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5),
            enter=enter,
            blocks=[block(c, attn, i) for i, attn in enumerate(layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, soft_cap=cap),
        )


def weights(c: Gemma4UnifiedConfig) -> WeightMap:
    """Some checkpoints hold key and value weights for the blocks that never use them."""
    readers = range(c.num_hidden_layers - c.num_kv_shared_layers, c.num_hidden_layers)
    unused = [f"*layers.{i}.self_attn.[kv]_*" for i in readers]
    return WeightMap(
        gemma2.WEIGHTS.model,
        blocks=gemma2.WEIGHTS.blocks,
        block=gemma2.WEIGHTS.block | {"scale": "layer_scalar"},
        ignore=[*unused, *(f"*{tower}.*" for tower in TOWERS)],
    )


GEMMA4_UNIFIED = Architecture(
    entry_class=Gemma4UnifiedForCausalLM,
    config=Gemma4UnifiedConfig,
    weights=weights,
    model_type="gemma4_unified_text",
    model_types=["gemma4_unified"],
    class_names=["Gemma4UnifiedForConditionalGeneration"],
    examples=examples.GEMMA4_UNIFIED,
)
