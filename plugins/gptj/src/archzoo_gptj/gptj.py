"""GPT-J: parallel attention and MLP, from one norm."""

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, RopeSpec, Rotary
from archzoo_gptj import examples


class GPTJConfig(Config):
    vocab_size: int = 50400
    hidden_size: int = key(4096, "hidden_size", "n_embd")
    num_hidden_layers: int = key(28, "num_hidden_layers", "n_layer")
    num_attention_heads: int = key(16, "num_attention_heads", "n_head")
    max_position_embeddings: int = key(2048, "max_position_embeddings", "n_positions")
    n_inner: int | None = None
    rotary_dim: int | None = 64
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = False


class GPTJBlock(Module):
    def __init__(self, c: GPTJConfig) -> None:
        super().__init__()
        d = c.hidden_size
        rotary = Rotary(RopeSpec(interleaved=True), width=c.rotary_dim)
        self.norm = LayerNorm(d, c.layer_norm_epsilon)
        self.attn = Attention(d, c.num_attention_heads, rotary=rotary)
        self.mlp = MLP(d, c.n_inner or 4 * d, act=c.activation_function, bias=True)

    def forward(self, h: Stream) -> Stream:
        x = self.norm(h)
        return h + self.attn(x) + self.mlp(x)


class GPTJForCausalLM(CausalLM):
    def __init__(self, c: GPTJConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[GPTJBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_epsilon),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings, bias=True),
        )


WEIGHTS = WeightMap(
    {"embed": "transformer.wte", "norm": "transformer.ln_f", "head": "lm_head"},
    blocks="transformer.h.{i}",
    block={
        "norm": "ln_1",
        "attn.{q,k,v,o}": "attn.{q,k,v,out}_proj",
        "mlp.{up,down}": "mlp.fc_{in,out}",
    },
)

GPTJ = Architecture(
    entry_class=GPTJForCausalLM,
    config=GPTJConfig,
    weights=WEIGHTS,
    model_type="gptj",
    examples=examples.GPTJ,
)
