"""BioGPT: OPT with a scaled embedding."""

from archzoo import Architecture, CausalLM, WeightMap, key
from archzoo.layers import Embedding, Head, LayerNorm
from archzoo_biogpt import examples
from archzoo_opt import opt


class BioGptConfig(opt.OPTConfig):
    vocab_size: int = 42384
    hidden_size: int = 1024
    ffn_dim: int = key(4096, "intermediate_size")
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    activation_function: str = key("gelu", "hidden_act")
    max_position_embeddings: int = 1024
    scale_embedding: bool = True


class BioGptForCausalLM(CausalLM):
    def __init__(self, c: BioGptConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5 if c.scale_embedding else 1.0),
            enter=opt.OffsetPositions(c.max_position_embeddings, d),
            blocks=[opt.OPTBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(d, 1e-5),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {
        "{embed,enter}": "biogpt.embed_{tokens,positions}",
        "norm": "biogpt.layer_norm",
        "head": "output_projection",
    },
    blocks="biogpt.layers.{i}",
    block=opt.BLOCK,
)

BIOGPT = Architecture(
    entry_class=BioGptForCausalLM,
    config=BioGptConfig,
    weights=WEIGHTS,
    model_type="biogpt",
    examples=examples.BIOGPT,
)
