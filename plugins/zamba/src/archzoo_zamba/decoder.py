"""What both Zambas have: Mamba blocks, some of which first run a transformer that they share.

Each use of the transformer has a KV cache of its own, and reads the embedding beside the stream.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from archzoo import ByLayer, Carry, CausalLM, Config, Module, Stored, Stream, WeightMap, key
from archzoo.layers import (
    ColumnLinear,
    Embedding,
    Head,
    Heads,
    PagedAttention,
    RMSNorm,
    Rotary,
    RowLinear,
    Scoring,
)

Entries = Mapping[str, str | Stored]


class SharingConfig(Config):
    vocab_size: int = 32000
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    attention_head_dim: PositiveInt | None = key(None, "head_dim", "attention_head_dim")
    layers_block_type: ByLayer[Literal["mamba", "linear_attention", "hybrid"]] = key(
        None, "layer_types"
    )
    mamba_d_conv: int = 4
    mamba_expand: PositiveInt = 2
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    """Without it, transformers ties nothing: each use has a transformer of its own."""

    @abstractmethod
    def usual_hybrids(self) -> Sequence[int]: ...

    @abstractmethod
    def mamba(self) -> Module: ...

    @abstractmethod
    def mlp(self) -> Module: ...

    def transformers(self) -> int:
        """How many take turns."""
        return 1

    def rotary(self) -> Rotary | None:
        return None

    def hybrids(self) -> Sequence[int]:
        """The blocks that use a transformer."""
        if self.layers_block_type is None:
            return self.usual_hybrids()
        return [i for i, kind in enumerate(self.layers_block_type) if kind == "hybrid"]

    def holders(self) -> dict[int, int]:
        """For each of those, the block with which its transformer is stored."""
        blocks = self.hybrids()
        turns = self.transformers() if self.tie_word_embeddings else len(blocks)
        return {i: blocks[use % turns] for use, i in enumerate(blocks)}

    def heads(self) -> dict[str, Heads]:
        count = self.num_attention_heads
        size = self.attention_head_dim or 2 * self.hidden_size // count
        keys = Heads(self.num_key_value_heads or count, size)
        return {"q": Heads(count, size), "k": keys, "v": keys}


class Transformer(Module):
    """The weights that blocks share."""

    def __init__(self, c: SharingConfig) -> None:
        super().__init__()
        d, heads = c.hidden_size, c.heads()
        widths = {name: part.width for name, part in heads.items()}
        self.attn_norm = RMSNorm(2 * d, c.rms_norm_eps)
        self.qkv = ColumnLinear(2 * d, widths, heads=list(heads.values()))
        self.o = RowLinear(widths["q"], d)
        self.mlp_norm = RMSNorm(d, c.rms_norm_eps)
        self.mlp = c.mlp()


class KeepEmbedding(Module):
    def __init__(self, embedded: Carry) -> None:
        super().__init__()
        self.embedded = embedded

    def forward(self, h: Stream) -> Stream:
        self.embedded.put(h)
        return h


class MambaBlock(Module):
    def __init__(self, c: SharingConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mamba = c.mamba()

    def forward(self, h: Stream) -> Stream:
        return h + self.mamba(self.norm(h))


class HybridBlock(MambaBlock):
    def __init__(self, c: SharingConfig, shared: Transformer, embedded: Carry) -> None:
        super().__init__(c)
        q, k, _ = c.heads().values()
        self.shared, self.embedded = shared, embedded
        self.attn = PagedAttention(
            q.count,
            q.size,
            kv_heads=k.count,
            rotary=c.rotary(),
            scoring=Scoring(scale=(q.size / 2) ** -0.5),
        )
        self.linear = RowLinear(c.hidden_size, c.hidden_size)

    def qkv(self, x: Stream) -> Stream:
        return self.shared.qkv(x)

    def mlp(self, x: Stream) -> Stream:
        return self.shared.mlp(x)

    def forward(self, h: Stream) -> Stream:
        x = self.shared.attn_norm(h.concat(self.embedded.get(h)))
        x = self.mlp(self.shared.mlp_norm(self.shared.o(self.attn(self.qkv(x)))))
        return h + self.mamba(self.norm(h + self.linear(x)))


class SharingForCausalLM(CausalLM):
    def __init__(
        self, c: SharingConfig, hybrid: Callable[[Any, Transformer, Carry], Module] = HybridBlock
    ) -> None:
        embedded, holders = Carry(c.hidden_size), c.holders()
        shared = {i: Transformer(c) for i, holder in holders.items() if i == holder}
        super().__init__(
            embed=Embedding(c.vocab_size, c.hidden_size),
            enter=KeepEmbedding(embedded),
            blocks=[
                hybrid(c, shared[holders[i]], embedded) if i in holders else MambaBlock(c)
                for i in range(c.num_hidden_layers)
            ],
            norm=RMSNorm(c.hidden_size, c.rms_norm_eps),
            head=Head(c.hidden_size, c.vocab_size, tied=c.tie_word_embeddings),
        )


def weight_map(
    c: SharingConfig,
    transformer: str,
    mamba: Callable[[str, str], Entries],
    mlp: Mapping[str, str],
    more: Entries | None = None,
    ignore: Sequence[str] = (),
) -> WeightMap:
    """`transformer` is its stored name. It is mapped in the first block that has it."""
    model = {"embed": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"}
    entries, hybrids = {**model, **(more or {})}, set(c.hybrids())
    for i in range(c.num_hidden_layers):
        place = f"model.layers.{i}" + ".mamba_decoder" * (i in hybrids)
        entries[f"blocks.{i}.norm"] = f"{place}.input_layernorm"
        entries |= mamba(f"blocks.{i}.mamba", f"{place}.mamba")
    shared = {
        "{attn,mlp}_norm": "{input,pre_ff}_layernorm",
        "{q,k,v,o}": "self_attn.{}_proj",
        **{f"mlp.{ours}": f"feed_forward.{theirs}" for ours, theirs in mlp.items()},
    }
    block = {f"shared.{ours}": f"{transformer}.{theirs}" for ours, theirs in shared.items()}
    block["linear"] = "linear"
    tied = {
        f"model.layers.{i}.{transformer}": f"model.layers.{holder}.{transformer}"
        for i, holder in c.holders().items()
        if i != holder
    }
    return WeightMap(entries, blocks="model.layers.{i}", block=block, ignore=ignore, tied=tied)
