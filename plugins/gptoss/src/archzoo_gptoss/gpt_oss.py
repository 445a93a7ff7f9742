"""gpt-oss: attention sinks, a sliding window on even layers, biased experts, clamped SwiGLU."""

from typing import Any

from pydantic import PositiveFloat, model_validator

from archzoo import Architecture, CausalLM, Module, Stored, Stream, WeightMap, WindowedConfig, key
from archzoo.layers import (
    Activation,
    Attention,
    Embedding,
    Experts,
    Head,
    RMSNorm,
    RopeSpec,
    Rotary,
    Router,
)
from archzoo_gptoss import examples

YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(WindowedConfig):
    vocab_size: int = 201088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_hidden_layers: int = 36
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 8
    head_dim: int | None = 64
    num_local_experts: int = key(128, "num_experts")
    num_experts_per_tok: int = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: PositiveFloat = 7.0
    max_position_embeddings: int = 131072
    sliding_window: int | None = 128
    attention_bias: bool = True
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(theta=150_000)

    def slides(self, i: int) -> bool:
        return i % 2 == 0

    @model_validator(mode="before")
    @classmethod
    def _yarn_unless_stated(cls, raw: Any) -> Any:
        """YaRN is the default as a whole: a stated RoPE config inherits none of its keys."""
        absent = isinstance(raw, dict) and raw.get("rope_parameters") is None
        return raw | {"rope_parameters": YARN} if absent else raw


class GptOssBlock(Module):
    def __init__(self, c: GptOssConfig, i: int) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = Attention(
            d,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            rotary=Rotary(c.rope),
            window=c.window(i),
            sinks=True,
        )
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        # A softmax over all experts, renormalised over the top k, is the softmax over the top k.
        router = Router(d, c.num_local_experts, c.num_experts_per_tok, normalize=True, bias=True)
        gate = Activation("silu", alpha=c.swiglu_alpha, limit=c.swiglu_limit, up_offset=1.0)
        self.mlp = Experts(d, c.intermediate_size, router, act=gate, bias=True)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class GptOssForCausalLM(CausalLM):
    def __init__(self, c: GptOssConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[GptOssBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: GptOssConfig) -> WeightMap:
    def stacked(name: str, groups: int = 1) -> Stored:
        return Stored(name, groups=groups, transposed=True, weight="", bias="_bias")

    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v,o}": "self_attn.{}_proj",
            "attn.sinks": "self_attn.sinks",
            "mlp.router": "mlp.router",
            # Gate and up are interleaved, output by output.
            "mlp.{gate,up}": stacked("mlp.experts.gate_up_proj", c.intermediate_size),
            "mlp.down": stacked("mlp.experts.down_proj"),
        },
    )


GPT_OSS = Architecture(
    entry_class=GptOssForCausalLM,
    config=GptOssConfig,
    weights=weights,
    model_type="gpt_oss",
    examples=examples.GPT_OSS,
)
