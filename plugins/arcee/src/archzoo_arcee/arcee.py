"""AFM: Llama with an ungated MLP of squared ReLUs."""

from archzoo import Architecture
from archzoo.layers import MLP
from archzoo_arcee import examples
from archzoo_llama.llama import WEIGHTS, LlamaConfig, LlamaForCausalLM


class ArceeConfig(LlamaConfig):
    hidden_size: int = 2560
    intermediate_size: int = 18432
    hidden_act: str = "relu2"
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5

    def mlp(self, i: int) -> MLP:
        d = self.hidden_size
        return MLP(d, self.intermediate_size, act=self.hidden_act, bias=self.mlp_bias)


class ArceeForCausalLM(LlamaForCausalLM):
    pass


ARCEE = Architecture(
    entry_class=ArceeForCausalLM,
    config=ArceeConfig,
    weights=WEIGHTS,
    model_type="arcee",
    examples=examples.ARCEE,
)
