"""FlexOlmo: OLMo-2 with experts."""

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Experts, RopeSpec, Router
from archzoo_moe import decoder
from archzoo_olmo import examples
from archzoo_olmo2 import olmo2


class FlexOlmoConfig(olmo2.Olmo2Config):
    vocab_size: int = 100352
    num_experts: int = key(7, "num_local_experts")
    num_experts_per_tok: int = 5
    norm_topk_prob: bool = False
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec(theta=5e5)

    def mlp(self, i: int) -> Experts:
        d, top_k = self.hidden_size, self.num_experts_per_tok
        router = Router(d, self.num_experts, top_k, normalize=self.norm_topk_prob)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class FlexOlmoForCausalLM(olmo2.Olmo2ForCausalLM):
    pass


NORMS = {"attn_norm": "post_attention_layernorm", "mlp_norm": "post_feedforward_layernorm"}
WEIGHTS = WeightMap(
    decoder.WEIGHTS.model, blocks="model.layers.{i}", block=decoder.WEIGHTS.block | NORMS
)

FLEX_OLMO = Architecture(
    entry_class=FlexOlmoForCausalLM,
    config=FlexOlmoConfig,
    weights=WEIGHTS,
    model_type="flex_olmo",
    examples=examples.FLEX_OLMO,
)
