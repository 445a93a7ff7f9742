"""OLMoE: pre-norm blocks with routed experts, and queries and keys normed over all heads."""

from archzoo import Architecture, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import Attention, Embedding, Experts, Head, RMSNorm, RopeSpec, Rotary, Router


class OlmoeConfig(Config):
    vocab_size: int = 50304
    hidden_size: int = 2048
    intermediate_size: int = 2048
    num_hidden_layers: int = 16
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    num_experts: int = key(64, "num_local_experts")
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    hidden_act: str = "silu"
    max_position_embeddings: int = 4096
    attention_bias: bool = False
    clip_qkv: float | None = None
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    rope: RopeSpec


class OlmoeBlock(Module):
    def __init__(self, c: OlmoeConfig) -> None:
        super().__init__()
        d = c.hidden_size
        self.attn_norm = RMSNorm(d, c.rms_norm_eps)
        self.attn = Attention(
            d,
            c.num_attention_heads,
            kv_heads=c.num_key_value_heads,
            bias=c.attention_bias,
            qk_norm=RMSNorm.over_all_heads(c.rms_norm_eps),
            clip=c.clip_qkv,
            rotary=Rotary(c.rope),
        )
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        router = Router(d, c.num_experts, c.num_experts_per_tok, normalize=c.norm_topk_prob)
        self.mlp = Experts(d, c.intermediate_size, router, act=c.hidden_act)

    def forward(self, h: Stream) -> Stream:
        h = h + self.attn(self.attn_norm(h))
        return h + self.mlp(self.mlp_norm(h))


class OlmoeForCausalLM(CausalLM):
    def __init__(self, c: OlmoeConfig) -> None:
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            blocks=[OlmoeBlock(c) for _ in range(c.num_hidden_layers)],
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
        "mlp.router": "mlp.gate",
        "mlp.{gate,up}": ["mlp.experts.{e}.{}_proj", Stored("mlp.experts.gate_up_proj", weight="")],
        "mlp.down": ["mlp.experts.{e}.down_proj", Stored("mlp.experts.down_proj", weight="")],
    },
)

TINY = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}

OLMOE = Architecture(
    entry_class=OlmoeForCausalLM,
    config=OlmoeConfig,
    weights=WEIGHTS,
    model_type="olmoe",
    examples=[TINY, TINY | {"norm_topk_prob": True, "clip_qkv": 1.0, "attention_bias": True}],
)
