"""EXAONE 3: Llama's maths under other names, or under Llama's where transformers saved it so."""

from archzoo import Architecture, CausalLM, Config, Module, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_exaone import examples


class ExaoneConfig(Config):
    vocab_size: int = 102400
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_hidden_layers: int = key(32, "num_layers")
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 8
    head_dim: int | None = None
    hidden_act: str = key("silu", "activation_function")
    max_position_embeddings: int = 4096
    attention_bias: bool = False
    mlp_bias: bool = False
    rms_norm_eps: float = key(1e-5, "layer_norm_epsilon")
    tie_word_embeddings: bool = False
    rope: RopeSpec = RopeSpec(theta=500_000)


class ExaoneBlock(Module):
    def __init__(self, c: ExaoneConfig) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = Attention(
            c.hidden_size,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            head_dim=c.head_dim,
            bias=c.attention_bias,
            rotary=Rotary(c.rope),
        )
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act, bias=c.mlp_bias)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class ExaoneForCausalLM(CausalLM):
    def __init__(self, c: ExaoneConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[ExaoneBlock(c) for _ in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {
        "embed": ["transformer.wte", "model.embed_tokens"],
        "norm": ["transformer.ln_f", "model.norm"],
        "head": "lm_head",
    },
    blocks=["transformer.h.{i}", "model.layers.{i}"],
    block={
        "attn_norm": ["ln_1", "input_layernorm"],
        "attn.{q,k,v,o}": ["attn.attention.{q,k,v,out}_proj", "self_attn.{}_proj"],
        "mlp_norm": ["ln_2", "post_attention_layernorm"],
        "mlp.{gate,up,down}": ["mlp.c_{fc_0,fc_1,proj}", "mlp.{}_proj"],
    },
)

EXAONE3 = Architecture(
    entry_class=ExaoneForCausalLM,
    config=ExaoneConfig,
    weights=WEIGHTS,
    model_type="exaone",
    class_names=["LlamaForCausalLM"],
    examples=examples.EXAONE3,
)
