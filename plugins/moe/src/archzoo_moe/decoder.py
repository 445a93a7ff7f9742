"""What most MoE families share: a pre-norm decoder whose config builds attention and the MLP."""

from abc import abstractmethod

from archzoo import CausalLM, Config, Module, Stored, Stream, WeightMap
from archzoo.layers import Attention, Embedding, Head, RMSNorm, RopeSpec


class MoeConfig(Config):
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec()

    @abstractmethod
    def attention(self, i: int) -> Attention: ...

    @abstractmethod
    def mlp(self, i: int) -> Module: ...


class MoeBlock(Module):
    def __init__(self, c: MoeConfig, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = c.mlp(i)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class MoeForCausalLM(CausalLM):
    def __init__(self, c: MoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[MoeBlock(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


# Experts are published one by one; transformers holds them stacked, and may save them so.
STACKED_GATE_UP = Stored("mlp.experts.gate_up_proj", weight="")
STACKED_DOWN = Stored("mlp.experts.down_proj", weight="")

WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp.router": "mlp.gate",
        "mlp.{gate,up}": ["mlp.experts.{e}.{}_proj", STACKED_GATE_UP],
        "mlp.down": ["mlp.experts.{e}.down_proj", STACKED_DOWN],
    },
)
