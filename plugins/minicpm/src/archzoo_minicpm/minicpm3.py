"""MiniCPM3: latent attention in dense blocks, with the embedding, branches and logits scaled."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from archzoo import Architecture, CausalLM, Stream
from archzoo.layers import Embedding, Head, RMSNorm
from archzoo_deepseek.decoder import DeepseekMoeBlock
from archzoo_deepseek.deepseek_v3 import DeepseekV3Config, weights
from archzoo_minicpm import examples


class MiniCPM3Config(DeepseekV3Config):
    vocab_size: int = 73448
    hidden_size: int = 2560
    intermediate_size: int = 6400
    num_hidden_layers: int = 62
    num_attention_heads: int = 40
    q_lora_rank: int | None = 768
    kv_lora_rank: int = 256
    qk_nope_head_dim: int = 64
    qk_rope_head_dim: int = 32
    v_head_dim: int = 0
    mlp_bias: Literal[False] = False
    scale_emb: float = 12
    scale_depth: float | None = 1.4
    dim_model_base: PositiveInt | None = 256
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope_interleave: Literal[False] = False

    @field_validator("v_head_dim", mode="before")
    @classmethod
    def _null_is_derived(cls, value: Any) -> Any:
        return value or 0

    @model_validator(mode="after")
    def _derive_value_size(self) -> Self:
        self.v_head_dim = self.v_head_dim or self.hidden_size // max(self.num_attention_heads, 1)
        return self

    def has_experts(self, i: int) -> bool:
        return False


class MiniCPM3Block(DeepseekMoeBlock):
    def __init__(self, c: MiniCPM3Config, i: int) -> None:
        super().__init__(c, i)
        self.scale = 1.0 if c.scale_depth is None else c.scale_depth / c.num_hidden_layers**0.5

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.attn(self.attn_norm(h))
        return h + self.scale * self.dense(self.mlp_norm(h))


class MiniCPM3ForCausalLM(CausalLM):
    def __init__(self, c: MiniCPM3Config) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=c.scale_emb),
            blocks=[MiniCPM3Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(d, c.rms_norm_eps),
            head=Head(
                d, c.vocab_size, tied=c.tie_word_embeddings, scale=(c.dim_model_base or d) / d
            ),
        )


MINICPM3 = Architecture(
    entry_class=MiniCPM3ForCausalLM,
    config=MiniCPM3Config,
    weights=weights,
    model_type="minicpm3",
    examples=examples.MINICPM3,
)
