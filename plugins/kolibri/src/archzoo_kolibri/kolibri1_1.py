"""Kolibri 1.1: the layers without a window are sparse, and share keys and values in NVFP4."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator

from archzoo import Architecture, ByLayer, Carry, Module, Stream, Unsupported, key
from archzoo.layers import ColumnLinear, Heads, PagedAttention, RowLinear, TokenCache
from archzoo_deepseek.decoder import DeepseekMoeForCausalLM
from archzoo_deepseek.indexer import check_heads
from archzoo_deepseek.sandwich import SandwichBlock
from archzoo_kolibri import examples
from archzoo_kolibri.kolibri1 import Kolibri1Config, weights
from archzoo_kolibri.sparse import (
    GROUP,
    BestBlocks,
    BestKeys,
    BlockMean,
    EachHeadNorm,
    Round,
    nvfp4,
)

_CHOOSERS, _SOURCES = (0, 2, 3, 5), (0, 0, 0, 3, 4, 5, 5, 5, 5, 0)
"""By default, among the sparse layers: those that choose blocks, and whose keys each one reads."""


class Kolibri1_1Config(Kolibri1Config):
    intermediate_size: int = key(3584, "mlp_only_intermediate_size")
    mlp_only_layers: list[NonNegativeInt] | None = None
    sliding_window: PositiveInt = 513
    layer_types: ByLayer[Literal["indexed_attention", "sliding_attention"]] = None  # type: ignore[assignment]
    index_layers: list[int] | None = None
    kv_source_layers: ByLayer[int] = None
    index_topk: PositiveInt = 2048
    index_pool_size: PositiveInt = 16384
    index_compression: PositiveInt = 16
    index_num_heads: PositiveInt = 12
    index_num_local_tokens: NonNegativeInt = 128
    index_num_sink_tokens: NonNegativeInt = 8

    @model_validator(mode="after")
    def _sparse_layers_fit(self) -> Self:
        if self.head_dim % GROUP:
            raise ValueError(f"head_dim must be a multiple of {GROUP}, to be rounded to NVFP4")
        if self.index_num_heads * self.num_key_value_heads > self.num_attention_heads:
            raise ValueError("index_num_heads is more than the query heads of one KV head")
        budget = self.index_topk + self.index_num_local_tokens + self.index_num_sink_tokens
        blocks, rest = divmod(self.index_pool_size, self.index_compression)
        if rest or (blocks - 1) * self.index_compression < budget:
            raise ValueError(
                "index_pool_size must be a multiple of index_compression, and one block more than "
                "index_topk, index_num_local_tokens and index_num_sink_tokens together"
            )
        return self

    def sparse_layers(self) -> list[int]:
        return [i for i in range(self.num_hidden_layers) if self.window(i) is None]

    def chooses_blocks(self, i: int) -> bool:
        sparse, listed = self.sparse_layers(), self.index_layers
        if listed is not None and sparse[0] not in listed:
            raise Unsupported("index_layers must have the first layer with indexed_attention")
        return sparse.index(i) in _CHOOSERS if listed is None else i in listed

    def kv_source(self, i: int) -> int:
        sparse, listed = self.sparse_layers(), self.kv_source_layers
        if listed is None:
            if len(sparse) > len(_SOURCES):
                raise Unsupported(f"over {len(_SOURCES)} sparse layers need kv_source_layers")
            return sparse[_SOURCES[sparse.index(i)]] if i in sparse else i
        source = listed[i]
        if source != i and not (
            source < i and {source, i} <= {*sparse} and listed[source] == source
        ):
            raise Unsupported(
                f"kv_source_layers[{i}]: only a sparse layer may read the keys of another, "
                "which is earlier, sparse, and has its own"
            )
        return source

    def has_experts(self, i: int) -> bool:
        return i not in ((0, 1) if self.mlp_only_layers is None else self.mlp_only_layers)


class TwoStageIndexer(Module):
    """It reads attention's own first query heads and first key head, rounded.

    Without `blocks` of its own, it chooses among those that an earlier layer has put in `pool`.
    """

    def __init__(self, c: Kolibri1_1Config, key: Carry, pool: Carry | None) -> None:
        super().__init__()
        size, block = c.head_dim, c.index_compression
        check_heads(c.index_num_heads, size)
        self.key, self.width, self.blocks = key, c.index_num_heads * size, None
        if pool is None:
            self.mean, self.means = BlockMean(size, block), TokenCache(size, every=block)
            self.blocks = BestBlocks(c.index_pool_size // block, block=block)
            pool = self.blocks.carry()
        self.pool, self.keys = pool, TokenCache(size)
        self.choose = BestKeys(
            c.index_topk, c.index_num_sink_tokens, c.index_num_local_tokens, block
        )

    def forward(self, q: Stream) -> Stream:
        q, k = q.like(nvfp4(q.tensor()[:, : self.width])), self.key.get(q).tensor()
        if self.blocks is not None:
            mean = self.mean(q.like(torch.cat([k, torch.zeros_like(k)], 1)))
            self.pool.put(self.blocks(q, self.means(q.like(nvfp4(mean.tensor())))))
        return self.choose(q, self.keys(q.like(nvfp4(k))), self.pool.get(q))


class SparseAttention(Module):
    """It has no RoPE. With a `source`, it has no keys or values either."""

    def __init__(
        self, c: Kolibri1_1Config, source: "SparseAttention | None", pool: Carry | None
    ) -> None:
        super().__init__()
        q, kv = Heads(c.num_attention_heads, c.head_dim), Heads(c.num_key_value_heads, c.head_dim)
        parts = {"q": q} if source else {"q": q, "k": kv, "v": kv}
        widths = {name: part.width for name, part in parts.items()}
        self.qkv = ColumnLinear(c.hidden_size, widths, heads=list(parts.values()))
        self.q_norm = EachHeadNorm(q, c.rms_norm_eps)
        self.k_norm = None if source else EachHeadNorm(kv, c.rms_norm_eps)
        self.round = Round(kv, kv)
        self.key: Carry = source.key if source else Carry(kv.size)
        self.heads: PagedAttention = PagedAttention(
            q.count,
            q.size,
            kv_heads=kv.count,
            kv_from=source.heads if source else None,
            indexer=TwoStageIndexer(c, self.key, pool),
        )
        self.o = RowLinear(q.width, c.hidden_size)

    def forward(self, x: Stream) -> Stream:
        q, *kv = self.qkv(x).split(*self.qkv.parts.values())
        qkv = q = self.q_norm(q)
        if self.k_norm is not None:
            k = self.k_norm(kv[0])
            self.key.put(x.like(k.tensor()[:, : self.key.width]))
            qkv = q.concat(self.round(k.concat(kv[1])))
        return self.o(self.heads.attend(qkv, index=q))


class Kolibri1_1ForCausalLM(DeepseekMoeForCausalLM):
    def __init__(self, c: Kolibri1_1Config) -> None:
        blocks: list[Any] = [SandwichBlock(c, i) for i in range(c.num_hidden_layers)]
        pool = None
        for i, block in enumerate(blocks):
            source = None if c.kv_source(i) == i else blocks[c.kv_source(i)].attn
            if c.window(i) is None:
                block.attn = SparseAttention(c, source, None if c.chooses_blocks(i) else pool)
                pool = block.attn.heads.indexer.pool
        super().__init__(c, lambda _, i: blocks[i])


KOLIBRI1_1 = Architecture(
    entry_class=Kolibri1_1ForCausalLM,
    config=Kolibri1_1Config,
    weights=weights,
    model_type="kolibri1_1",
    examples=examples.KOLIBRI1_1,
)
