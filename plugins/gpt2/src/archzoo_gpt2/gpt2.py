"""GPT-2: learned positions, LayerNorms, and matrices stored [in, out]."""

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, Scoring
from archzoo_gpt2 import examples


class GPT2Config(Config):
    vocab_size: int = 50257
    hidden_size: int = key(768, "hidden_size", "n_embd")
    num_hidden_layers: int = key(12, "num_hidden_layers", "n_layer")
    num_attention_heads: int = key(12, "num_attention_heads", "n_head")
    max_position_embeddings: int = key(1024, "max_position_embeddings", "n_positions")
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def attention(self, i: int) -> Attention:
        d, heads = self.hidden_size, self.num_attention_heads
        scale = (d // heads) ** -0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= i + 1
        return Attention(d, heads, bias=True, scoring=Scoring(scale=scale))


class GPT2Block(Module):
    def __init__(self, c: GPT2Config, i: int) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.attn = c.attention(i)
        self.mlp_norm = LayerNorm(d, c.layer_norm_epsilon)
        self.mlp = MLP(d, c.n_inner or 4 * d, act=c.activation_function, bias=True)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class GPT2LMHeadModel(CausalLM):
    def __init__(self, c: GPT2Config) -> None:
        d = c.hidden_size
        super().__init__(
            embed=Embedding(c.vocab_size, d, learned_positions=c.max_position_embeddings),
            blocks=[GPT2Block(c, i) for i in range(c.num_hidden_layers)],
            norm=LayerNorm(d, c.layer_norm_epsilon),
            head=Head(d, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {
        "embed": "transformer.wte",
        "embed.positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    blocks="transformer.h.{i}",
    block={
        "{attn,mlp}_norm": "ln_{1,2}",
        "attn.{q,k,v}": Stored("attn.c_attn", transposed=True),
        "attn.o": Stored("attn.c_proj", transposed=True),
        "mlp.{up,down}": Stored("mlp.c_{fc,proj}", transposed=True),
    },
)

GPT2 = Architecture(
    entry_class=GPT2LMHeadModel,
    config=GPT2Config,
    weights=WEIGHTS,
    model_type="gpt2",
    checked_on=["openai-community/gpt2"],
    model_types=["gpt-sw3"],
    examples=examples.GPT2,
)
