"""Phi-1 to Phi-2: parallel attention and MLP from one LayerNorm, with partial RoPE and biases."""

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import MLP, Attention, Embedding, Head, LayerNorm, RopeSpec, Rotary
from archzoo_phi import examples


class PhiConfig(Config):
    vocab_size: int = 51200
    hidden_size: int = 2048
    intermediate_size: int = 8192
    num_hidden_layers: int = 24
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "gelu_new"
    layer_norm_eps: float = 1e-5
    qk_layernorm: bool = False
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(partial=0.5)


class PhiBlock(Module):
    def __init__(self, c: PhiConfig) -> None:
        super().__init__()
        size = c.head_dim or c.hidden_size // c.num_attention_heads
        self.norm = LayerNorm(c.hidden_size, c.layer_norm_eps)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=True,
            qk_norm=LayerNorm.per_head(c.layer_norm_eps) if c.qk_layernorm else None,
            rotary=Rotary(c.rope, width=int(size * (c.rope.partial or 1))),
        )
        self.mlp = MLP(c.hidden_size, c.intermediate_size, act=c.hidden_act, bias=True)

    def forward(self, h: Stream) -> Stream:
        x = self.norm(h)
        return h + self.attn(x) + self.mlp(x)


class PhiForCausalLM(CausalLM):
    def __init__(self, c: PhiConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[PhiBlock(c) for _ in range(c.num_hidden_layers)],
            norm=LayerNorm(c.hidden_size, c.layer_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings, bias=True),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "norm": "input_layernorm",
        "attn.{q,k,v}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_layernorm",
        "attn.o": "self_attn.dense",
        "mlp.{up,down}": "mlp.fc{1,2}",
    },
)

PHI = Architecture(
    entry_class=PhiForCausalLM,
    config=PhiConfig,
    weights=WEIGHTS,
    model_type="phi",
    checked_on=["microsoft/phi-1_5"],
    examples=examples.PHI,
)
