"""Qwen2: Llama's blocks with biases on q, k and v, and a sliding window on the later layers."""

from archzoo import Architecture, CausalLM, Module, Stream, WeightMap, WindowedConfig
from archzoo.layers import Attention, Embedding, GatedMLP, Head, RMSNorm, RopeSpec, Rotary
from archzoo_qwen import examples


class Qwen2Config(WindowedConfig):
    vocab_size: int = 151936
    hidden_size: int = 4096
    intermediate_size: int = 22016
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 32
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False
    max_window_layers: int = 28
    rope: RopeSpec = RopeSpec()

    def slides(self, i: int) -> bool:
        return i >= self.max_window_layers

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=True,
            out_bias=False,
            rotary=Rotary(self.rope),
            window=self.window(i) if self.use_sliding_window else None,
        )


class Qwen2Block(Module):
    def __init__(self, c: Qwen2Config, i: int) -> None:
        super().__init__()
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.attn = c.attention(i)
        self.mlp_norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = GatedMLP(c.hidden_size, c.intermediate_size, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class Qwen2ForCausalLM(CausalLM):
    def __init__(self, c: Qwen2Config) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[Qwen2Block(c, i) for i in range(c.num_hidden_layers)],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


WEIGHTS = WeightMap(
    {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    blocks="model.layers.{i}",
    block={
        "attn_norm": "input_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "attn.{q,k}_norm": "self_attn.{}_norm",
        "mlp_norm": "post_attention_layernorm",
        "mlp.{gate,up,down}": "mlp.{}_proj",
    },
)

QWEN2 = Architecture(
    entry_class=Qwen2ForCausalLM,
    config=Qwen2Config,
    weights=WEIGHTS,
    model_type="qwen2",
    examples=examples.QWEN2,
)
