"""XGLM: OPT with a scaled embedding and sinusoidal positions."""

from typing import Literal

from archzoo import Architecture, CausalLM, WeightMap, key
from archzoo.layers import Embedding, Head, LayerNorm
from archzoo_opt import examples, opt
from archzoo_opt.sinusoids import Sinusoids


class XGLMConfig(opt.OPTConfig):
    vocab_size: int = 256008
    hidden_size: int = key(1024, "hidden_size", "d_model")
    ffn_dim: int = 4096
    num_hidden_layers: int = key(24, "num_hidden_layers", "num_layers")
    num_attention_heads: int = key(16, "num_attention_heads", "attention_heads")
    activation_function: str = "gelu"
    scale_embedding: bool = True
    pad_token_id: Literal[0, 1] | None = 1
    """A later one would blank a position's sinusoids."""


class XGLMForCausalLM(CausalLM):
    def __init__(self, c: XGLMConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, scale=d**0.5 if c.scale_embedding else 1.0),
            enter=Sinusoids(d, d // 2 - 1, offset=2),
            blocks=[opt.OPTBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(d, 1e-5),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.layer_norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block=opt.BLOCK,
    ignore=["model.embed_positions.weights"],
)

XGLM = Architecture(
    entry_class=XGLMForCausalLM,
    config=XGLMConfig,
    weights=WEIGHTS,
    model_type="xglm",
    examples=examples.XGLM,
)
