"""Jais 2: Llama with LayerNorms, biases, and an ungated MLP of squared ReLUs."""

from archzoo import Architecture
from archzoo.layers import MLP, LayerNorm
from archzoo_jais import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class Jais2Config(LlamaConfig):
    vocab_size: int = 150272
    hidden_size: int = 3328
    intermediate_size: int = 26624
    num_attention_heads: int = 26
    hidden_act: str = "relu2"
    max_position_embeddings: int = 8192
    attention_bias: bool = True
    mlp_bias: bool = True
    layer_norm_eps: float = 1e-5

    def mlp(self, i: int) -> MLP:
        d = self.hidden_size
        return MLP(d, self.intermediate_size, act=self.hidden_act, bias=self.mlp_bias)

    def norm(self) -> LayerNorm:
        return LayerNorm(self.hidden_size, self.layer_norm_eps)


class Jais2ForCausalLM(LlamaForCausalLM):
    pass


JAIS2 = Architecture(
    entry_class=Jais2ForCausalLM,
    config=Jais2Config,
    weights=WEIGHTS,
    model_type="jais2",
    examples=examples.JAIS2,
)
