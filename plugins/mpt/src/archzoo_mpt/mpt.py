"""MPT: pre-norm blocks with ALiBi and no biases."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, Scoring
from archzoo_baichuan.alibi import slopes
from archzoo_mpt import examples


class MptConfig(Config):
    vocab_size: int = 50368
    hidden_size: int = key(2048, "hidden_size", "d_model")
    num_hidden_layers: int = key(24, "num_hidden_layers", "n_layers")
    num_attention_heads: PositiveInt = key(16, "num_attention_heads", "n_heads")
    max_position_embeddings: Annotated[int, Field(gt=1)] = key(2048, "max_seq_len")
    layer_norm_epsilon: float = 1e-5
    clip_qkv: float | None = key(None, "attn_config.clip_qkv")
    softmax_scale: float | None = key(None, "attn_config.softmax_scale")
    alibi_bias_max: PositiveInt = key(8, "attn_config.alibi_bias_max")
    tie_word_embeddings: bool = True
    # The checkpoints' own code reads these, and transformers assumes these values.
    expansion_ratio: Literal[4] = 4
    no_bias: Literal[True] = True
    logit_scale: None = None
    norm_type: Literal["low_precision_layernorm", "layernorm"] = "layernorm"
    attn_type: Literal["multihead_attention"] = key("multihead_attention", "attn_config.attn_type")
    alibi: Literal[True] = key(True, "attn_config.alibi")
    qk_ln: Literal[False] = key(False, "attn_config.qk_ln")
    prefix_lm: Literal[False] = key(False, "attn_config.prefix_lm")


class MptBlock(Module):
    def __init__(self, c: MptConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.num_attention_heads
        scoring = Scoring(scale=c.softmax_scale, slopes=slopes(heads) ** (c.alibi_bias_max / 8))
        self.attn_norm = LayerNorm(d, c.layer_norm_epsilon, bias=False)
        self.attn = Attention(d, heads, clip=c.clip_qkv or None, scoring=scoring)
        self.mlp_norm = LayerNorm(d, c.layer_norm_epsilon, bias=False)
        self.mlp = MLP(d, 4 * d)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class MptForCausalLM(CausalLM):
    def __init__(self, c: MptConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[MptBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_epsilon, bias=False),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "transformer.wte", "norm": "transformer.norm_f", "head": "lm_head"},
    blocks="transformer.blocks.{i}",
    block={
        "{attn,mlp}_norm": "norm_{1,2}",
        "attn.{q,k,v}": "attn.Wqkv",
        "attn.o": "attn.out_proj",
        "mlp.{up,down}": "ffn.{}_proj",
    },
)

MPT = Architecture(
    entry_class=MptForCausalLM,
    config=MptConfig,
    weights=WEIGHTS,
    model_type="mpt",
    examples=examples.MPT,
    reference="archzoo_mpt.references:mpt",
    class_names=["MPTForCausalLM"],
)
