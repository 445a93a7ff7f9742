"""Qwen3-Next: the hybrid with an MoE. Gated DeltaNet's projections are stored by key head."""

from pydantic import PositiveInt

from archzoo import Architecture, Module, Stored, WeightMap
from archzoo_qwen3next import examples, moe
from archzoo_qwen3next.hybrid import HybridForCausalLM, weight_map
from archzoo_qwen3next.mtp import MTP


class Qwen3NextConfig(moe.MoeConfig):
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def mlp(self, i: int) -> Module:
        on_step = (i + 1) % self.decoder_sparse_step == 0
        sparse = on_step and self.num_experts > 0 and i not in (self.mlp_only_layers or ())
        return moe.SparseMLP(self, self.norm_topk_prob) if sparse else super().mlp(i)


class Qwen3NextForCausalLM(HybridForCausalLM):
    pass


def weights(c: Qwen3NextConfig) -> WeightMap:
    projections = {
        "delta.{q,k,v,z}": Stored("linear_attn.in_proj_qkvz", groups=c.linear_num_key_heads),
        "delta.{b,a}": Stored("linear_attn.in_proj_ba", groups=c.linear_num_key_heads),
    }
    return weight_map(c, projections | moe.WEIGHTS)


QWEN3_NEXT = Architecture(
    entry_class=Qwen3NextForCausalLM,
    config=Qwen3NextConfig,
    weights=weights,
    model_type="qwen3_next",
    examples=examples.QWEN3_NEXT,
    mtp=MTP,
)
