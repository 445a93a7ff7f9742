"""Muse Glimmer's language model: gated attention, sandwich norms, and RoPE in three of four."""

from collections.abc import Callable
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from archzoo import Architecture, ByLayer, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary, Scoring
from archzoo_llama.gainless import GainlessRMSNorm
from archzoo_llama.gated import GatedAttention
from archzoo_muse import examples


class MuseGlimmerConfig(WindowedConfig):
    section = "text_config"

    vocab_size: int = 202048
    hidden_size: int = 6656
    intermediate_size: int = 19968
    num_hidden_layers: int = 52
    num_attention_heads: int = 32
    num_key_value_heads: int = 2
    head_dim: PositiveInt = 128
    sliding_window: int | None = 2048
    attention_bias: bool = False
    hidden_activation: str = "silu"
    qk_scale_factor: PositiveFloat = 3.87
    output_multiplier: float = 0.19611613513818404
    final_logit_softcapping: PositiveFloat = 20.0
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    post_norm_eps: float = 1e-8
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()
    layer_rope_theta: ByLayer[float] = None  # it says only which layers have RoPE

    def slides(self, i: int) -> bool:
        return (self.num_hidden_layers - 1 - i) % 4 != 0

    def attention(self, i: int, kind: type[GatedAttention] = GatedAttention) -> Module:
        rotates = self.slides(i) if self.layer_rope_theta is None else self.layer_rope_theta[i]
        return kind(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=GainlessRMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if rotates else None,
            window=self.window(i),
            scoring=Scoring(scale=self.qk_scale_factor * self.head_dim**-0.5),
        )


class MuseGlimmerBlock(Module):
    def __init__(self, c: MuseGlimmerConfig, i: int) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.attn = c.attention(i)
        self.attn_out_norm = RMSNorm(d, c.post_norm_eps, offset=1)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps, offset=1)
        self.mlp = GatedMLP(d, c.intermediate_size, act=c.hidden_activation)
        self.mlp_out_norm = RMSNorm(d, c.post_norm_eps, offset=1)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_out_norm(self.attn(self.attn_norm(h)))
        return h + self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class MuseGlimmerForCausalLM(CausalLM):
    def __init__(
        self, c: MuseGlimmerConfig, block: Callable[[Any, int], Module] = MuseGlimmerBlock
    ) -> None:
        d, scale, cap = c.hidden_size, c.output_multiplier, c.final_logit_softcapping
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            enter=GainlessRMSNorm(d, c.rms_norm_eps),
            blocks=[block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings, scale=scale, soft_cap=cap),
        )


WEIGHTS = WeightMap(
    {"{embed,norm}": "model.language_model.{embed_tokens,norm}", "head": "lm_head"},
    blocks="model.language_model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,pre_feedforward}_layernorm",
        "{attn,mlp}_out_norm": "post_{attention,feedforward}_layernorm",
        "attn.{q,k,v,o,gate}": "self_attn.{}_proj",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
    ignore=["model.vision_*", "model.audio_*"],
)

MUSE_GLIMMER = Architecture(
    entry_class=MuseGlimmerForCausalLM,
    config=MuseGlimmerConfig,
    weights=WEIGHTS,
    model_type="muse_glimmer_text",
    model_types=["muse_glimmer"],
    class_names=["MuseGlimmerForConditionalGeneration"],
    examples=examples.MUSE_GLIMMER,
)
