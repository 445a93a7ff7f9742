"""GLM-4 as transformers has it: Llama's blocks, with interleaved RoPE on half of each head."""

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_glm import examples


class GlmConfig(Config):
    vocab_size: int = 151552
    hidden_size: int = 4096
    intermediate_size: int = 13696
    num_hidden_layers: int = 40
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 2
    head_dim: int | None = 128
    hidden_act: str = "silu"
    max_position_embeddings: int = 131072
    attention_bias: bool = True
    rms_norm_eps: float = 1.5625e-7
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(partial=0.5, interleaved=True)


class GlmBlock(Module):
    def __init__(self, c: GlmConfig) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            out_bias=False,
            rotary=Rotary(c.rope),
        )
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class GlmForCausalLM(CausalLM):
    def __init__(self, c: GlmConfig, block: type[GlmBlock] = GlmBlock) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[block(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up}": "mlp.gate_up_proj",
        "mlp.down": "mlp.down_proj",
    },
)

GLM = Architecture(
    entry_class=GlmForCausalLM,
    config=GlmConfig,
    weights=WEIGHTS,
    model_type="glm",
    examples=examples.GLM,
)
