"""Qwen2: Llama's blocks with biases on q, k and v, and a window on the later layers."""

from typing import Literal, Self

from pydantic import model_validator

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary


class Qwen2Config(Config):
    vocab_size: int = 151936
    hidden_size: int = 4096
    intermediate_size: int = 22016
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope: RopeSpec

    def window(self, i: int) -> int | None:
        types = self.layer_types
        slides = types[i] == "sliding_attention" if types else i >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None

    @model_validator(mode="after")
    def _one_type_a_layer(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types needs one entry for each of num_hidden_layers")
        return self


class QwenBlock(Module):
    def __init__(self, c: Qwen2Config, attn: Attention) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = attn
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Qwen2ForCausalLM(CausalLM):
    def __init__(self, c: Qwen2Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[QwenBlock(c, self.attention(c, i)) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )

    @staticmethod
    def attention(c: Qwen2Config, i: int) -> Attention:
        return Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=True,
            out_bias=False,
            rotary=Rotary(c.rope),
            window=c.window(i),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,
    "sliding_window": 8,
    "max_window_layers": 1,
}

QWEN2 = Architecture(
    entry_class=Qwen2ForCausalLM,
    config=Qwen2Config,
    weights=WEIGHTS,
    model_type="qwen2",
    examples=[TINY, TINY | {"use_sliding_window": True, "tie_word_embeddings": True}],
)
