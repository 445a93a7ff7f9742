"""Persimmon: LayerNorms on the stream and on q and k, partial RoPE, and squared ReLUs."""

from archzoo import Architecture, Stored, WeightMap
from archzoo.layers import MLP, Attention, LayerNorm, RopeSpec, Rotary
from archzoo_llama.llama import LlamaConfig, LlamaForCausalLM
from archzoo_persimmon import examples


class PersimmonConfig(LlamaConfig):
    vocab_size: int = 262144
    intermediate_size: int = 16384
    num_hidden_layers: int = 36
    num_attention_heads: int = 64
    hidden_act: str = "relu2"
    max_position_embeddings: int = 16384
    layer_norm_eps: float = 1e-5
    qk_layernorm: bool = True
    rope: RopeSpec = RopeSpec(partial=0.5)

    def attention(self, i: int) -> Attention:
        size = self.hidden_size // self.num_attention_heads
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            bias=True,
            qk_norm=LayerNorm.per_head(self.layer_norm_eps) if self.qk_layernorm else None,
            rotary=Rotary(self.rope, width=int(size * (self.rope.partial or 1))),
        )

    def mlp(self, i: int) -> MLP:
        return MLP(self.hidden_size, self.intermediate_size, act=self.hidden_act, bias=True)

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.layer_norm_eps)


class PersimmonForCausalLM(LlamaForCausalLM):
    pass


def weights(c: PersimmonConfig) -> WeightMap:
    return WeightMap(
        {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
        blocks="model.layers.{i}",
        block={
            "{attn,mlp}_norm": "{input,post_attention}_layernorm",
            "attn.{q,k,v}": Stored("self_attn.query_key_value", groups=c.num_attention_heads),
            "attn.{q,k}_norm": "self_attn.{}_layernorm",
            "attn.o": "self_attn.dense",
            "mlp.{up,down}": "mlp.dense_{h_to_4h,4h_to_h}",
        },
    )


PERSIMMON = Architecture(
    entry_class=PersimmonForCausalLM,
    config=PersimmonConfig,
    weights=weights,
    model_type="persimmon",
    examples=examples.PERSIMMON,
)
