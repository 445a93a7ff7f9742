"""LFM2 with sigmoid-routed experts after some dense blocks."""

from archzoo import Architecture, Module, Stored, Stream, WeightMap
from archzoo.layers import Experts, GatedMLP, SigmoidRouter
from archzoo_deepseek.routers import UnbiasedRouter
from archzoo_lfm2 import examples, lfm2


class Lfm2MoeConfig(lfm2.Lfm2Config):
    hidden_size: int = 2048
    intermediate_size: int = 7168
    moe_intermediate_size: int = 1792
    num_dense_layers: int = 2
    num_experts: int = 32
    num_experts_per_tok: int = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def mlp(self, i: int) -> Module:
        if i < self.num_dense_layers:
            return GatedMLP(self.hidden_size, self.intermediate_size)
        return SparseMLP(self)


class SparseMLP(Module):
    def __init__(self, c: Lfm2MoeConfig) -> None:
        super().__init__()
        sizes = c.hidden_size, c.num_experts, c.num_experts_per_tok
        kind = SigmoidRouter if c.use_expert_bias else UnbiasedRouter
        router = kind(*sizes, normalize=c.norm_topk_prob, scale=c.routed_scaling_factor)
        self.experts = Experts(c.hidden_size, c.moe_intermediate_size, router)

    def forward(self, x: Stream) -> Stream:
        return self.experts(x)


class Lfm2MoeForCausalLM(lfm2.Lfm2ForCausalLM):
    pass


GATE_UP, DOWN = (Stored(f"feed_forward.experts.{n}_proj", weight="") for n in ("gate_up", "down"))
WEIGHTS = WeightMap(
    lfm2.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **lfm2.WEIGHTS.block,
        "mlp.experts.router.{weight,selection_bias}": "feed_forward.{gate.weight,expert_bias}",
        "mlp.experts.{gate,up}": ["feed_forward.experts.{e}.{w1,w3}", GATE_UP],
        "mlp.experts.down": ["feed_forward.experts.{e}.w2", DOWN],
    },
)

LFM2_MOE = Architecture(
    entry_class=Lfm2MoeForCausalLM,
    config=Lfm2MoeConfig,
    weights=WEIGHTS,
    model_type="lfm2_moe",
    examples=examples.LFM2_MOE,
)
