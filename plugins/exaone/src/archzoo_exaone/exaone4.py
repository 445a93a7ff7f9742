"""EXAONE 4: post-norm branches. In a model with sliding-window layers, only those have RoPE."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from archzoo import Architecture, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_exaone import examples


class Exaone4Config(WindowedConfig):
    vocab_size: int = 102400
    hidden_size: int = 4096
    intermediate_size: int = 16384
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 32
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    sliding_window_pattern: NonNegativeInt | Annotated[str, Field(pattern="^[LG]+$")] | None = 4
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        pattern = self.sliding_window_pattern or 1
        if isinstance(pattern, str):  # one letter per layer: local or global
            return pattern[i % len(pattern)] == "L"
        return (i + 1) % pattern != 0

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            qk_norm=RMSNorm.per_head(self.rms_norm_eps),
            rotary=Rotary(self.rope) if self.window(i) or self.sliding_window is None else None,
            window=self.window(i),
        )


class Exaone4Block(Module):
    def __init__(self, c: Exaone4Config, i: int) -> None:
        super().__init__()
        self.attn = c.attention(i)
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_norm(self.attn(h))
        return h + self.mlp_norm(self.mlp(h))


class Exaone4ForCausalLM(CausalLM):
    def __init__(self, c: Exaone4Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Exaone4Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "{attn,mlp}_norm": "post_{attention,feedforward}_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

EXAONE4 = Architecture(
    entry_class=Exaone4ForCausalLM,
    config=Exaone4Config,
    weights=WEIGHTS,
    model_type="exaone4",
    examples=examples.EXAONE4,
)
