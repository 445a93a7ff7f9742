"""DeepSeek-V3.2: V3, whose queries attend only to the keys that an indexer chooses."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from archzoo import Architecture, ByLayer, Module, Stream, WeightMap, key
from archzoo.layers import ColumnLinear, LayerNorm, Rotary, RotaryTable, TokenCache
from archzoo_deepseek import examples
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM, ListedMoeConfig, weight_map
from archzoo_deepseek.deepseek_v3 import ATTENTION, DeepseekV3Config
from archzoo_deepseek.indexer import LightningIndexer, Rotate
from archzoo_deepseek.mtp import mtp


class DeepseekV32Config(DeepseekV3Config, ListedMoeConfig):
    n_routed_experts: int = key(256, "num_experts", "num_local_experts")
    q_lora_rank: int = 1536
    max_position_embeddings: int = 163840
    index_topk: PositiveInt = 2048
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    layer_types: ByLayer[Literal["indexed_attention", "deepseek_sparse_attention"]] = None
    # The checkpoints' own code reads these; transformers assumes these values.
    rope_interleave: Literal[True] = True
    indexer_rope_interleave: Literal[False] = False

    @model_validator(mode="after")
    def _index_keys_hold_rope(self) -> Self:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(
                f"index_head_dim is {self.index_head_dim}, "
                f"less than the qk_rope_head_dim of {self.qk_rope_head_dim}"
            )
        return self

    def indexer(self, i: int) -> Module:
        return DsaIndexer(self)


class DsaIndexer(Module):
    """From attention's input and its normed query latent to each token's chosen keys.

    `eps` is that of the keys' norm. With `trailing`, RoPE rotates the end of a head.
    """

    def __init__(self, c: DeepseekV32Config, eps: float = 1e-6, trailing: bool = False) -> None:
        super().__init__()
        heads, size = c.index_n_heads, c.index_head_dim
        rope = c.rope.model_copy(update={"interleaved": c.indexer_rope_interleave})
        table = RotaryTable(Rotary(rope), c.qk_rope_head_dim)
        self.q = ColumnLinear(c.q_lora_rank, heads * size)
        self.k = ColumnLinear(c.hidden_size, size)
        self.weights = ColumnLinear(c.hidden_size, heads)
        self.rotate_q = Rotate(table, size, trailing=trailing)
        self.rotate_k = Rotate(table, size, norm=LayerNorm(size, eps), trailing=trailing)
        self.keys = TokenCache(size)
        self.choose = LightningIndexer(c.index_topk, heads, size)

    def forward(self, x: Stream, latent: Stream) -> Stream:
        keys = self.keys(self.rotate_k(self.k(x)))
        return self.choose(self.rotate_q(self.q(latent)), keys, self.weights(x))


class DeepseekV32ForCausalLM(DeepseekMoeForCausalLM):
    pass


INDEXER = {
    "attn.indexer.{q,k,weights}": "self_attn.indexer.{wq_b,wk,weights_proj}",
    "attn.indexer.rotate_k.norm": "self_attn.indexer.k_norm",
}


def weights(c: DeepseekV32Config) -> WeightMap:
    return weight_map(c, ATTENTION | INDEXER)


DEEPSEEK_V32 = Architecture(
    entry_class=DeepseekV32ForCausalLM,
    config=DeepseekV32Config,
    weights=weights,
    model_type="deepseek_v32",
    examples=examples.DEEPSEEK_V32,
    mtp=mtp(weights, reference="archzoo_deepseek.mtp_references:indexed"),
)
