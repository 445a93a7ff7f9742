"""BLOOM: GPT-2's blocks with ALiBi, after a norm on the embedding."""

from pydantic import PositiveInt

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, Scoring
from archzoo_baichuan.alibi import slopes
from archzoo_bloom import examples


class BloomConfig(Config):
    vocab_size: int = 250880
    hidden_size: int = key(64, "n_embed")
    num_hidden_layers: int = key(2, "num_hidden_layers", "n_layer")
    num_attention_heads: PositiveInt = key(8, "num_attention_heads", "n_head")
    layer_norm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: bool = False
    tie_word_embeddings: bool = True


class BloomBlock(Module):
    def __init__(self, c: BloomConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        self.adds_to_normed = c.apply_residual_connection_post_layernorm
        self.attn_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.attn = Attention(d, heads, bias=True, scoring=Scoring(slopes=slopes(heads)))
        self.mlp_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.mlp = MLP(d, 4 * d, act="gelu_new", bias=True)

    def forward(self, h: Stream) -> Stream:
        x = self.attn_norm(h)
        h = (x if self.adds_to_normed else h) + self.attn(x)
        x = self.mlp_norm(h)
        return (x if self.adds_to_normed else h) + self.mlp(x)


class BloomForCausalLM(CausalLM):
    def __init__(self, c: BloomConfig) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d),
            enter=LayerNorm(d, c.layer_norm_epsilon),
            blocks=[BloomBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(d, c.layer_norm_epsilon),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: BloomConfig) -> WeightMap:
    return WeightMap(
        {
            "embed": "transformer.word_embeddings",
            "enter": "transformer.word_embeddings_layernorm",
            "norm": "transformer.ln_f",
            "head": "lm_head",
        },
        blocks="transformer.h.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": Stored("self_attention.query_key_value", groups=c.num_attention_heads),
            "attn.o": "self_attention.dense",
            "mlp.{up,down}": "mlp.dense_{h_to_4h,4h_to_h}",
        },
    )


BLOOM = Architecture(
    entry_class=BloomForCausalLM,
    config=BloomConfig,
    weights=weights,
    model_type="bloom",
    examples=examples.BLOOM,
    reference="archzoo_bloom.references:native",
)
