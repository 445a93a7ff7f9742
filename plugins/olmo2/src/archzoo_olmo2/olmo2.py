"""OLMo-2: post-norm branches, and QK-norm over all heads."""

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_olmo2 import examples


class Olmo2Config(Config):
    vocab_size: int = 50304
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.attention_bias,
            qk_norm=RMSNorm.over_all_heads(self.rms_norm_eps),
            rotary=Rotary(self.rope),
        )

    def mlp(self, i: int) -> Module:
        return GatedMLP(self.hidden_size, self.intermediate_size, act=self.hidden_act)


class Olmo2Block(Module):
    def __init__(self, c: Olmo2Config, i: int) -> None:
        super().__init__()
        self.attn = c.attention(i)
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn_norm(self.attn(h))
        return h + self.mlp_norm(self.mlp(h))


class Olmo2ForCausalLM(CausalLM):
    def __init__(self, c: Olmo2Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Olmo2Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "attn_norm": "post_attention_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
        "mlp_norm": "post_feedforward_layernorm",
    },
)

OLMO2 = Architecture(
    entry_class=Olmo2ForCausalLM,
    config=Olmo2Config,
    weights=WEIGHTS,
    model_type="olmo2",
    examples=examples.OLMO2,
)
