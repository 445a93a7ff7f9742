"""GPT-Neo: GPT-2 with unscaled scores, no biases on q, k and v, and a window on some layers."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from archzoo import Architecture, ByLayer, WeightMap, key
from archzoo.layers import Attention, Scoring
from archzoo_gpt2 import examples, gpt2

Kind = Literal["global", "local"]


class GPTNeoConfig(gpt2.GPT2Config):
    hidden_size: int = 2048
    num_hidden_layers: int = key(24, "num_hidden_layers", "num_layers")
    num_attention_heads: int = key(16, "num_attention_heads", "num_heads")
    max_position_embeddings: int = 2048
    n_inner: int | None = key(None, "intermediate_size")
    window_size: int = 256
    attention_types: list[tuple[list[Kind], NonNegativeInt]] | None = None
    """Patterns of layers, each with its number of repeats."""
    attention_layers: ByLayer[Kind] = None
    """The same, written out."""

    @model_validator(mode="after")
    def _write_out_layers(self) -> Self:
        if self.attention_layers is None:
            patterns = self.attention_types or [(["global", "local"], 12)]
            if sum(len(kinds) * n for kinds, n in patterns) != min(self.num_hidden_layers, 4096):
                raise ValueError("attention_types must add up to num_layers")
            self.attention_layers = [kind for kinds, n in patterns for kind in kinds * n]
        return self

    def attention(self, i: int) -> Attention:
        local = (self.attention_layers or [])[i] == "local"
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            out_bias=True,
            window=self.window_size if local else None,
            scoring=Scoring(scale=1.0),
        )


class GPTNeoForCausalLM(gpt2.GPT2LMHeadModel):
    pass


WEIGHTS = WeightMap(
    gpt2.WEIGHTS.model,
    blocks="transformer.h.{i}",
    block={
        "{attn,mlp}_norm": "ln_{1,2}",
        "attn.{q,k,v,o}": "attn.attention.{q,k,v,out}_proj",
        "mlp.{up,down}": "mlp.c_{fc,proj}",
    },
)

GPT_NEO = Architecture(
    entry_class=GPTNeoForCausalLM,
    config=GPTNeoConfig,
    weights=WEIGHTS,
    model_type="gpt_neo",
    checked_on=["EleutherAI/gpt-neo-125m"],
    examples=examples.GPT_NEO,
)
