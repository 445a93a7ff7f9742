"""HyperCLOVA X: Granite's multipliers, and optionally a norm after each branch too."""

from archzoo import Architecture, Stream, WeightMap
from archzoo_hyperclovax import examples
from archzoo_llama import llama
from archzoo_llama.granite import GraniteBlock, GraniteConfig, GraniteForCausalLM


class HyperCLOVAXConfig(GraniteConfig):
    attention_multiplier: float | None = None  # type: ignore[assignment]
    use_post_norm: bool = True


class SandwichBlock(GraniteBlock):
    def __init__(self, c: HyperCLOVAXConfig, i: int) -> None:
        super().__init__(c, i)
        self.attn_out_norm = c.norm()
        self.mlp_out_norm = c.norm()

    def forward(self, h: Stream) -> Stream:
        h = h + self.scale * self.attn_out_norm(self.attn(self.attn_norm(h)))
        return h + self.scale * self.mlp_out_norm(self.mlp(self.mlp_norm(h)))


class HyperCLOVAXForCausalLM(GraniteForCausalLM):
    def __init__(self, c: HyperCLOVAXConfig) -> None:
        super().__init__(c, SandwichBlock if c.use_post_norm else GraniteBlock)
        self.head.scale = c.logits_scaling  # Granite divides by it


WEIGHTS = WeightMap(
    llama.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={**llama.WEIGHTS.block, "{attn,mlp}_out_norm": "post_norm{1,2}"},
)

HYPERCLOVAX = Architecture(
    entry_class=HyperCLOVAXForCausalLM,
    config=HyperCLOVAXConfig,
    weights=WEIGHTS,
    model_type="hyperclovax",
    examples=examples.HYPERCLOVAX,
)
