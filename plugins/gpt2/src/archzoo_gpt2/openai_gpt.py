"""The first GPT: GPT-2 with each norm after its add, and no final norm."""

from typing import Literal, Self

from pydantic import model_validator

from archzoo import Architecture, CausalLM, Stream, WeightMap, key
from archzoo.layers import Embedding, Head
from archzoo_gpt2 import examples, gpt2


class OpenAIGPTConfig(gpt2.GPT2Config):
    vocab_size: int = 40478
    max_position_embeddings: int = key(512, "max_position_embeddings", "n_positions")
    activation_function: Literal["gelu", "relu", "silu", "swish"] = key("gelu", "afn")

    @model_validator(mode="after")
    def _gelu_is_the_tanh_form(self) -> Self:
        self.activation_function = self.activation_function.replace("gelu", "gelu_new")  # type: ignore[assignment]
        return self


class OpenAIGPTBlock(gpt2.GPT2Block):
    def forward(self, h: Stream) -> Stream:
        h = self.attn_norm(h + self.attn(h))
        return self.mlp_norm(h + self.mlp(h))


class OpenAIGPTLMHeadModel(CausalLM):
    def __init__(self, c: OpenAIGPTConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, learned_positions=c.max_position_embeddings),
            blocks=[OpenAIGPTBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=None,
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"{embed,embed.positions}": "transformer.{tokens,positions}_embed", "head": "lm_head"},
    blocks="transformer.h.{i}",
    block=gpt2.WEIGHTS.block,
    ignore=["*position_ids"],
)

OPENAI_GPT = Architecture(
    entry_class=OpenAIGPTLMHeadModel,
    config=OpenAIGPTConfig,
    weights=WEIGHTS,
    model_type="openai-gpt",
    checked_on=["openai-community/openai-gpt"],
    examples=examples.OPENAI_GPT,
)
