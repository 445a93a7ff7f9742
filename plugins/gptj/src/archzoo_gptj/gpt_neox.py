"""GPT-NeoX and Pythia: a norm for each branch, and parallel or sequential branches."""

from typing import Annotated

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, RopeKeys, RopeSpec, Rotary
from archzoo_gptj import examples

ROPE_KEYS = RopeKeys(theta="rotary_emb_base", partial="rotary_pct")


class GPTNeoXConfig(Config):
    vocab_size: int = 50432
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_hidden_layers: int = 44
    num_attention_heads: int = 64
    hidden_act: str = "gelu"
    attention_bias: bool = True
    layer_norm_eps: float = 1e-5
    use_parallel_residual: bool = True
    tie_word_embeddings: bool = False
    rope: Annotated[RopeSpec, ROPE_KEYS] = RopeSpec(partial=0.25)


class GPTNeoXBlock(Module):
    def __init__(self, c: GPTNeoXConfig) -> None:
        super().__init__()
        d = c.hidden_size
        self.parallel = c.use_parallel_residual
        self.attn_norm = LayerNorm(d, c.layer_norm_eps)
        self.attn = Attention(
            d, c.num_attention_heads, bias=c.attention_bias, rotary=Rotary(c.rope)
        )
        self.mlp_norm = LayerNorm(d, c.layer_norm_eps)
        self.mlp = MLP(d, c.intermediate_size, act=c.hidden_act, bias=True)

    def forward(self, h: Stream) -> Stream:
        attended = h + self.attn(self.attn_norm(h))
        return attended + self.mlp(self.mlp_norm(h if self.parallel else attended))


class GPTNeoXForCausalLM(CausalLM):
    def __init__(self, c: GPTNeoXConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[GPTNeoXBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weights(c: GPTNeoXConfig) -> WeightMap:
    return WeightMap(
        {
            "embed": "gpt_neox.embed_in",
            "norm": "gpt_neox.final_layer_norm",
            "head": ["embed_out", "lm_head"],
        },
        blocks="gpt_neox.layers.{i}",
        block={
            "attn_norm": "input_layernorm",
            "attn.{q,k,v}": Stored("attention.query_key_value", groups=c.num_attention_heads),
            "attn.o": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp.{up,down}": "mlp.dense_{h_to_4h,4h_to_h}",
        },
    )


GPT_NEOX = Architecture(
    entry_class=GPTNeoXForCausalLM,
    config=GPTNeoXConfig,
    weights=weights,
    model_type="gpt_neox",
    checked_on=["EleutherAI/pythia-70m"],
    examples=examples.GPT_NEOX,
)
