"""GraniteMoE: Granite with an MoE in place of each MLP. Its experts are stored stacked."""

from archzoo import Architecture, Stored, WeightMap
from archzoo.layers import Experts, Router
from archzoo_llama.granite import GraniteConfig, GraniteForCausalLM
from archzoo_moe import decoder, examples


class GraniteMoeConfig(GraniteConfig):
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def mlp(self, i: int) -> Experts:
        d = self.hidden_size
        router = Router(d, self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    pass


MOE = "block_sparse_moe"
WEIGHTS = WeightMap(
    decoder.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **decoder.WEIGHTS.block,
        "mlp.router": [f"{MOE}.router.layer", f"{MOE}.router"],
        "mlp.{gate,up}": [f"{MOE}.input_linear", Stored(f"{MOE}.experts.gate_up_proj", weight="")],
        "mlp.down": [f"{MOE}.output_linear", Stored(f"{MOE}.experts.down_proj", weight="")],
    },
)

GRANITEMOE = Architecture(
    entry_class=GraniteMoeForCausalLM,
    config=GraniteMoeConfig,
    weights=WEIGHTS,
    model_type="granitemoe",
    checked_on=["ibm-granite/granite-3.1-1b-a400m-instruct"],
    examples=examples.GRANITEMOE,
)
