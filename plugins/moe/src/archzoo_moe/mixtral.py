"""Mixtral: Mistral with an MoE, whose routing weights sum to one."""

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Attention, Experts, RopeSpec, Rotary, Router
from archzoo_moe import decoder, examples


class MixtralConfig(decoder.MoeConfig):
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 8
    num_local_experts: int = key(8, "num_experts")
    num_experts_per_tok: int = 2
    max_position_embeddings: int = 131072
    sliding_window: int | None = None
    rms_norm_eps: float = 1e-5
    rope: RopeSpec = RopeSpec(theta=1_000_000)

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            rotary=Rotary(self.rope),
            window=self.sliding_window,
        )

    def mlp(self, i: int) -> Experts:
        d = self.hidden_size
        router = Router(d, self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class MixtralForCausalLM(decoder.MoeForCausalLM):
    pass


WEIGHTS = WeightMap(
    decoder.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **decoder.WEIGHTS.block,
        "mlp.router": ["block_sparse_moe.gate", "mlp.gate"],
        "mlp.{gate,up}": ["block_sparse_moe.experts.{e}.{w1,w3}", decoder.STACKED_GATE_UP],
        "mlp.down": ["block_sparse_moe.experts.{e}.w2", decoder.STACKED_DOWN],
    },
)

MIXTRAL = Architecture(
    entry_class=MixtralForCausalLM,
    config=MixtralConfig,
    weights=WEIGHTS,
    model_type="mixtral",
    examples=examples.MIXTRAL,
    reference="archzoo_moe.references:native",
)
