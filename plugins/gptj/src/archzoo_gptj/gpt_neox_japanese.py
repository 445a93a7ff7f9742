"""ABEJA's GPT-NeoX: sequential branches, with no bias but one on the last attention's output."""

from typing import Annotated

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, RopeSpec, Rotary
from archzoo_gptj import examples
from archzoo_gptj.gpt_neox import ROPE_KEYS


class GPTNeoXJapaneseConfig(Config):
    vocab_size: int = 32000
    hidden_size: int = 2560
    intermediate_multiple_size: int = 4
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    rope: Annotated[RopeSpec, ROPE_KEYS] = RopeSpec(partial=1)


class GPTNeoXJapaneseBlock(Module):
    def __init__(self, c: GPTNeoXJapaneseConfig, i: int) -> None:
        super().__init__()
        d, last = c.hidden_size, i == c.num_hidden_layers - 1
        rotary = Rotary(c.rope, width=int(d // c.num_attention_heads * (c.rope.partial or 1)))
        self.attn_norm = LayerNorm(d, c.layer_norm_eps)
        self.attn = Attention(d, c.num_attention_heads, out_bias=last, rotary=rotary)
        self.mlp_norm = LayerNorm(d, c.layer_norm_eps)
        self.mlp = MLP(d, d * c.intermediate_multiple_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class GPTNeoXJapaneseForCausalLM(CausalLM):
    def __init__(self, c: GPTNeoXJapaneseConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[GPTNeoXJapaneseBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: GPTNeoXJapaneseConfig) -> WeightMap:
    return WeightMap(
        {"{embed,norm}": "gpt_neox_japanese.{embed_in,final_layer_norm}", "head": "embed_out"},
        blocks="gpt_neox_japanese.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": Stored("attention.query_key_value", groups=c.num_attention_heads),
            "attn.o": Stored("attention.dense", bias="_bias"),
            "mlp.{up,down}": "mlp.dense_{h_to_4h,4h_to_h}",
        },
    )


GPT_NEOX_JAPANESE = Architecture(
    entry_class=GPTNeoXJapaneseForCausalLM,
    config=GPTNeoXJapaneseConfig,
    weights=weights,
    model_type="gpt_neox_japanese",
    examples=examples.GPT_NEOX_JAPANESE,
)
