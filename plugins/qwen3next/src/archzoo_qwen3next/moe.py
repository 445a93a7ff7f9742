"""The MoE: routed experts, and a shared expert with its own gate."""

from archzoo import Module, Stored, Stream
from archzoo.layers import ColumnLinear, Experts, GatedMLP, Router
from archzoo_qwen3next.hybrid import HybridConfig


class MoeConfig(HybridConfig):
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    num_experts: int = 512
    num_experts_per_tok: int = 10


class SparseMLP(Module):
    def __init__(self, c: MoeConfig, normalize: bool) -> None:
        super().__init__()
        d, act = c.hidden_size, c.hidden_act
        router = Router(d, c.num_experts, c.num_experts_per_tok, normalize=normalize)
        self.experts = Experts(d, c.moe_intermediate_size, router, act=act)
        self.shared = GatedMLP(d, c.shared_expert_intermediate_size, act=act)
        self.share = ColumnLinear(d, 1, act="sigmoid")

    def forward(self, x: Stream) -> Stream:
        # Scaling before the last projection leaves that free to fuse with the add.
        inner = self.shared.gate_up(x) * self.share(x)
        return self.experts(x) + self.shared.down(inner)


WEIGHTS = {
    "mlp.experts.router": "mlp.gate",
    "mlp.experts.{gate,up}": [
        "mlp.experts.{e}.{}_proj",
        Stored("mlp.experts.gate_up_proj", weight=""),
    ],
    "mlp.experts.down": ["mlp.experts.{e}.down_proj", Stored("mlp.experts.down_proj", weight="")],
    "mlp.shared.{gate,up,down}": "mlp.shared_expert.{}_proj",
    "mlp.share": "mlp.shared_expert_gate",
}
