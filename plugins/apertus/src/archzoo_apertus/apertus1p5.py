"""Apertus 1.5's language model, whose head leaves out the tokens of images and audio."""

from pydantic import PositiveInt

from archzoo import Architecture, CausalLM, Unsupported
from archzoo.layers import Embedding, Head
from archzoo_apertus import examples
from archzoo_apertus.apertus import WEIGHTS, ApertusConfig
from archzoo_llama.llama import LlamaBlock


class Apertus1p5TextConfig(ApertusConfig):
    vocab_size: int = 266752
    output_vocab_size: PositiveInt | None = None


class Apertus1p5TextForCausalLM(CausalLM):
    def __init__(self, c: Apertus1p5TextConfig) -> None:
        d, outputs = c.hidden_size, c.output_vocab_size or c.vocab_size
        if outputs > c.vocab_size or (c.tie_word_embeddings and outputs < c.vocab_size):
            raise Unsupported(
                "output_vocab_size exceeds vocab_size, or rules out tie_word_embeddings"
            )
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            blocks=[LlamaBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=c.norm(),
            head=Head(d, outputs, tied=c.tie_word_embeddings),
        )


APERTUS1P5_TEXT = Architecture(
    entry_class=Apertus1p5TextForCausalLM,
    config=Apertus1p5TextConfig,
    weights=WEIGHTS,
    model_type="apertus1p5_text",
    examples=examples.APERTUS1P5_TEXT,
)
