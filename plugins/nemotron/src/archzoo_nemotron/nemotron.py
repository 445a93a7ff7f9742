"""Nemotron-4 and Minitron: Llama with LayerNorms of gain 1 + w, partial RoPE and an ungated MLP."""

from archzoo import Architecture
from archzoo.layers import MLP, LayerNorm, RopeSpec
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM
from archzoo_nemotron import examples


class LayerNorm1P(LayerNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)
        self.offset = 1.0


class NemotronConfig(LlamaConfig):
    vocab_size: int = 256000
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_attention_heads: int = 48
    hidden_act: str = "relu2"
    max_position_embeddings: int = 4096
    norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(partial=0.5)

    def mlp(self, i: int) -> MLP:
        d = self.hidden_size
        return MLP(d, self.intermediate_size, act=self.hidden_act, bias=self.mlp_bias)

    def norm(self) -> LayerNorm:
        return LayerNorm1P(self.hidden_size, self.norm_eps)


class NemotronForCausalLM(LlamaForCausalLM):
    pass


NEMOTRON = Architecture(
    entry_class=NemotronForCausalLM,
    config=NemotronConfig,
    weights=WEIGHTS,
    model_type="nemotron",
    examples=examples.NEMOTRON,
)
