"""GLM-5 (`glm_moe_dsa`): DeepSeek-V3.2, where a block may reuse an earlier one's choice of keys."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from archzoo import Architecture, Carry, Module, Stream
from archzoo.layers import Indexer
from archzoo_deepseek.decoder import DeepseekMoeBlock, DeepseekMoeForCausalLM
from archzoo_deepseek.deepseek_v32 import DeepseekV32Config, DsaIndexer, weights
from archzoo_deepseek.mtp import mtp, sparse_block
from archzoo_glm import examples

Kinds = list[Literal["full", "shared"]]


class GlmMoeDsaConfig(DeepseekV32Config):
    vocab_size: int = 154880
    hidden_size: int = 6144
    intermediate_size: int = 12288
    num_hidden_layers: int = 78
    num_attention_heads: int = 64
    q_lora_rank: int = 2048
    qk_nope_head_dim: int = 192
    v_head_dim: int = 256
    n_group: int = 1
    topk_group: int = 1
    max_position_embeddings: int = 202752
    rms_norm_eps: float = 1e-5
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: Literal[True] = True  # type: ignore[assignment]
    indexer_types: Kinds | None = None
    index_topk_pattern: Kinds | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @field_validator("index_topk_pattern", mode="before")
    @classmethod
    def _spelt_out(cls, value: object) -> object:
        names = {"F": "full", "S": "shared"}
        return [names.get(letter, letter) for letter in value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _the_first_block_chooses(self) -> Self:
        name = "index_topk_pattern" if self.indexer_types is None else "indexer_types"
        if (listed := getattr(self, name)) is not None and len(listed) < self.num_hidden_layers:
            raise ValueError(f"{name} has {len(listed)} entries, fewer than num_hidden_layers")
        if self.reuses(0):
            name = "index_skip_topk_offset" if listed is None else name
            raise ValueError(f"by {name}, block 0 reuses an earlier block's choice of keys")
        return self

    def reuses(self, i: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[i] == "shared"
        return max(i - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) > 0

    def indexer(self, i: int) -> Module:
        return Reuse() if self.reuses(i) else SharingIndexer(self)


class SharingIndexer(DsaIndexer):
    chosen: Carry | None
    """Set if the next block reuses the choice."""

    def forward(self, x: Stream, latent: Stream) -> Stream:
        chosen = super().forward(x, latent)
        if self.chosen is not None:
            self.chosen.put(chosen)
        return chosen


class Reuse(Module):
    chosen: Carry

    def forward(self, x: Stream, *more: Stream) -> Stream:
        return self.chosen.get(x)


def sharing_choices(c: GlmMoeDsaConfig, blocks: list[Any]) -> list[Any]:
    """Give one `Carry` to the indexers of all the blocks that pass a choice on, or reuse one."""
    chosen = Indexer(c.index_topk).carry()
    for i, block in enumerate(blocks):
        shares = c.reuses(i) or (i + 1 < len(blocks) and c.reuses(i + 1))
        block.attn.indexer.chosen = chosen if shares else None
    return blocks


class GlmMoeDsaForCausalLM(DeepseekMoeForCausalLM):
    def __init__(self, c: GlmMoeDsaConfig) -> None:
        blocks = sharing_choices(c, [DeepseekMoeBlock(c, i) for i in range(c.num_hidden_layers)])
        super().__init__(c, lambda _, i: blocks[i])


def mtp_block(c: GlmMoeDsaConfig) -> Module:
    """It chooses its own keys, for every proposal."""
    block: Module = sharing_choices(c, [sparse_block(c)])[0]
    return block


GLM_MOE_DSA = Architecture(
    entry_class=GlmMoeDsaForCausalLM,
    config=GlmMoeDsaConfig,
    weights=weights,
    model_type="glm_moe_dsa",
    examples=examples.GLM_MOE_DSA,
    mtp=mtp(weights, block=mtp_block, reference="archzoo_deepseek.mtp_references:indexed"),
)
