"""MiniMax-M2: sigmoid-routed experts in every block, QK-norm over all heads, and partial RoPE."""

from typing import Literal

from pydantic import PositiveInt

from archzoo import Architecture, WeightMap, key
from archzoo.layers import Attention, Experts, RMSNorm, RopeSpec, Rotary, SigmoidRouter
from archzoo_minimax import examples
from archzoo_moe import mixtral
from archzoo_moe.decoder import MoeConfig, MoeForCausalLM


class MiniMaxM2Config(MoeConfig):
    vocab_size: int = 200064
    hidden_size: int = 3072
    intermediate_size: int = 1536
    num_hidden_layers: int = 62
    num_attention_heads: int = 48
    num_key_value_heads: int = 8
    head_dim: int = 128
    rotary_dim: PositiveInt | None = None
    """The published spelling of `partial_rotary_factor`, which wins where both are given."""
    partial_rotary_factor: float | None = key(
        None, "rope_scaling.partial_rotary_factor", "rope_parameters.partial_rotary_factor"
    )
    num_local_experts: int = key(256, "num_experts")
    num_experts_per_tok: int = 8
    max_position_embeddings: int = 196608
    rms_norm_eps: float = 1e-6
    rope: RopeSpec = RopeSpec(theta=5_000_000, partial=1)
    # Published configs state these; transformers assumes these values.
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0

    def attention(self, i: int) -> Attention:
        return Attention(
            self.hidden_size,
            self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            qk_norm=RMSNorm.over_all_heads(self.rms_norm_eps),
            rotary=Rotary(self.rope, width=None if self.partial_rotary_factor else self.rotary_dim),
        )

    def mlp(self, i: int) -> Experts:
        d = self.hidden_size
        router = SigmoidRouter(d, self.num_local_experts, self.num_experts_per_tok, normalize=True)
        return Experts(d, self.intermediate_size, router, act=self.hidden_act)


class MiniMaxM2ForCausalLM(MoeForCausalLM):
    pass


WEIGHTS = WeightMap(
    mixtral.WEIGHTS.model,
    blocks="model.layers.{i}",
    block={
        **{ours: theirs for ours, theirs in mixtral.WEIGHTS.block.items() if ours != "mlp.router"},
        "mlp.router.{weight,selection_bias}": [
            "block_sparse_moe.{gate.weight,e_score_correction_bias}",
            "mlp.{gate.weight,e_score_correction_bias}",
        ],
    },
)

MINIMAX_M2 = Architecture(
    entry_class=MiniMaxM2ForCausalLM,
    config=MiniMaxM2Config,
    weights=WEIGHTS,
    model_type="minimax_m2",
    examples=examples.MINIMAX_M2,
)
