"""Qwen4 with an MoE in every block and n-gram embeddings in some, and its experimental release."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from archzoo import Architecture, Module, Stored, WeightMap
from archzoo.layers import Embedding
from archzoo_qwen3next import moe
from archzoo_qwen4 import examples, qwen4
from archzoo_qwen4.ngrams import DilatedConv, NgramHash, NgramLayer, table_sizes


class Qwen4MoeConfig(qwen4.Qwen4Config, moe.MoeConfig):
    norm_topk_prob: bool = True
    indexer_n_heads: PositiveInt | None = 4
    ple_layer_ids: list[int] | None = None
    ple_embed_dim: PositiveInt | None = None
    ple_conv_kernel_size: int = 4
    ngram_size: int = Field(3, le=16)
    heads_per_ngram: int = Field(8, le=64)
    ngram_vocab_size_base: int = Field(20_000_000, lt=2**31)
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    split_ngram_parts: int = Field(512, ge=1, le=4096)
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None

    def mlp(self, i: int) -> Module:
        return moe.SparseMLP(self, normalize=self.norm_topk_prob)

    def ngrams(self, i: int) -> Module | None:
        """`ple_layer_ids` count from 1."""
        if i + 1 not in (listed := sorted(set(self.ple_layer_ids or ()))):
            return None
        heads, d = (self.ngram_size - 1) * self.heads_per_ngram, self.hidden_size
        sizes = table_sizes(self.ngram_vocab_size_base, heads, listed.index(i + 1))
        rows = sum(sizes) + -sum(sizes) % self.make_ngram_vocab_size_divisible_by
        end = self.eos_token_id[0] if isinstance(self.eos_token_id, list) else self.eos_token_id
        return NgramLayer(
            NgramHash(self.ngram_size, sizes, self.vocab_size, end or 0),
            Embedding(rows, (self.ple_embed_dim or d) // heads),
            DilatedConv(self.hc_count * d, self.ple_conv_kernel_size, self.ngram_size),
            d,
            self.rms_norm_eps,
        )

    @model_validator(mode="after")
    def _check_ngrams(self) -> Self:
        if not self.ple_layer_ids:
            return self
        if not all(1 <= i <= self.num_hidden_layers for i in self.ple_layer_ids):
            raise ValueError(f"ple_layer_ids must lie in 1 to {self.num_hidden_layers}")
        if self.eos_token_id in (None, []):
            raise ValueError("ple_layer_ids needs an eos_token_id")
        heads = max(self.ngram_size - 1, 0) * self.heads_per_ngram
        if heads < 1 or (self.ple_embed_dim or self.hidden_size) % heads:
            raise ValueError("(ngram_size - 1) * heads_per_ngram must divide ple_embed_dim")
        return self


class Qwen4ExpConfig(Qwen4MoeConfig):
    """Without the indexer's keys, attention is dense."""

    indexer_n_heads: PositiveInt | None = None
    indexer_kv_heads: Literal[1] | None = None
    indexer_head_dim: PositiveInt | None = None
    indexer_budget: PositiveInt | None = None
    indexer_compress_ratio: Annotated[int, Field(ge=1, le=16)] | None = None


class Qwen4MoeForCausalLM(qwen4.Qwen4ForCausalLM):
    pass


class Qwen4ExpForCausalLM(qwen4.Qwen4ForCausalLM):
    pass


def weights(c: Qwen4MoeConfig) -> WeightMap:
    table = "ple.ple_embedding.ngram_embedding"
    ngrams = {
        "ngrams.table": [Stored(table + ".shard_{s}", shards=c.split_ngram_parts), table],
        "ngrams.hash.multipliers": "ple.ple_embedding.layer_multipliers",
        "ngrams.hash.{sizes,offsets}": "ple.ple_embedding.ngram_heads_{vocab_sizes,offsets}",
        "ngrams.{key,value,conv}": "ple.{key_proj,value_proj,conv1d}",
        "ngrams.norm_{key,query,conv}": "ple.norm_{}",
    }
    return qwen4.weights(c, moe.WEIGHTS | ngrams)


QWEN4_MOE = Architecture(
    entry_class=Qwen4MoeForCausalLM,
    config=Qwen4MoeConfig,
    weights=weights,
    model_type="qwen4_moe_text",
    model_types=["qwen4_moe"],
    class_names=["Qwen4MoeForConditionalGeneration"],
    examples=examples.QWEN4_MOE,
    mtp=qwen4.MTP,
)
QWEN4_EXP = Architecture(
    entry_class=Qwen4ExpForCausalLM,
    config=Qwen4ExpConfig,
    weights=weights,
    model_type="qwen4_exp_text",
    model_types=["qwen4_exp"],
    class_names=["Qwen4ExpForConditionalGeneration"],
    examples=examples.QWEN4_MOE,
    mtp=qwen4.MTP,
)
