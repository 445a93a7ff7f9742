"""StarCoder2: Llama with LayerNorms, biases, an ungated MLP and a sliding window."""

from typing import Literal

from archzoo import Architecture, WeightMap
from archzoo.layers import MLP, Attention, LayerNorm, Rotary
from archzoo_llama import llama
from archzoo_starcoder import examples


class Starcoder2Config(llama.LlamaConfig):
    vocab_size: int = 49152
    hidden_size: int = 3072
    intermediate_size: int = 12288
    num_hidden_layers: int = 30
    num_attention_heads: int = 24
    num_key_value_heads: int = 2
    hidden_act: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 4096
    sliding_window: int | None = None
    use_bias: bool = True
    norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    norm_type: Literal["layer_norm"] = "layer_norm"
    mlp_type: Literal["default"] = "default"

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            bias=self.use_bias,
            rotary=Rotary(self.rope),
            window=self.sliding_window,
        )

    def mlp(self, i: int) -> MLP:
        d = self.hidden_size
        return MLP(d, self.intermediate_size, act=self.hidden_act, bias=self.use_bias)

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.norm_epsilon)


class Starcoder2ForCausalLM(llama.LlamaForCausalLM):
    pass


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        "{attn,mlp}_norm": "{input,post_attention}_layernorm",
        "attn.{q,k,v,o}": "self_attn.{}_proj",
        "mlp.{up,down}": "mlp.c_{fc,proj}",
    },
)

STARCODER2 = Architecture(
    entry_class=Starcoder2ForCausalLM,
    config=Starcoder2Config,
    weights=WEIGHTS,
    model_type="starcoder2",
    examples=examples.STARCODER2,
)
