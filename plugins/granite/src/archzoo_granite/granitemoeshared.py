"""GraniteMoE with a shared expert."""

from pydantic import NonNegativeInt

from archzoo import Architecture, Stream, WeightMap
from archzoo.layers import GatedMLP
from archzoo_granite import examples
from archzoo_llama.granite import GraniteBlock, GraniteForCausalLM
from archzoo_moe import granitemoe


class GraniteMoeSharedConfig(granitemoe.GraniteMoeConfig):
    shared_intermediate_size: NonNegativeInt = 0


class GraniteMoeSharedBlock(GraniteBlock):
    def __init__(self, c: GraniteMoeSharedConfig, i: int) -> None:
        super().__init__(c, i)
        width = c.shared_intermediate_size
        self.shared = GatedMLP(c.hidden_size, width, act=c.hidden_act) if width else None

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.attn(self.attn_norm(h))
        x = self.mlp_norm(h)
        h = h + self.scale * self.mlp(x)
        return h if self.shared is None else h + self.scale * self.shared(x)


class GraniteMoeSharedForCausalLM(GraniteForCausalLM):
    def __init__(self, c: GraniteMoeSharedConfig) -> None:
        super().__init__(c, GraniteMoeSharedBlock)


WEIGHTS = WeightMap(
    granitemoe.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **granitemoe.WEIGHTS.block,
        "attn.sinks": "self_attn.sinks",
        "shared.{gate,up}": "shared_mlp.input_linear",
        "shared.down": "shared_mlp.output_linear",
    },
)

GRANITEMOESHARED = Architecture(
    entry_class=GraniteMoeSharedForCausalLM,
    config=GraniteMoeSharedConfig,
    weights=WEIGHTS,
    model_type="granitemoeshared",
    examples=examples.GRANITEMOESHARED,
)
