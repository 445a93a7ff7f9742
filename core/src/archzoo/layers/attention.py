"""Causal attention over the paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.reference.attention import prepare
from archzoo.kernels.specs import AttentionSpec, ChosenKeys, QKPrep
from archzoo.layers.indexer import chosen_keys
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.module import Module, parameter
from archzoo.layers.norm import QKNorm, check_epsilon
from archzoo.layers.parallel.heads import HeadShard
from archzoo.layers.parallel.partition import Sharder, uneven
from archzoo.layers.parallel.streams import local_columns, sliced
from archzoo.layers.rotary import Rotary
from archzoo.layers.stateful import KVLayer
from archzoo.layers.stream import Step, Stream, expect

MAX_HEAD_DIM = 256
"""Of latent attention and of the delta rule."""
MAX_PAGED_HEAD_DIM = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Scoring:
    """How a query scores a key, as data that every backend supports."""

    scale: float | None = None
    """On `q·k`; by default `head_dim ** -0.5`."""
    query_scale: Callable[[Tensor], Tensor] | None = None
    """A further factor for each token, from the tokens' positions."""
    soft_cap: float | None = None
    """`soft_cap * tanh(score / soft_cap)`, after the scale."""
    slopes: Tensor | None = None
    """[heads]: adds `slope * (key position - query position)`, as ALiBi does."""
    block_mask: Tensor | None = None
    """Bool [heads or 1, query blocks, key blocks]: the causal pairs that are visible."""
    block_size: int = 1
    """Positions in a block of `block_mask`."""


class PagedAttention(KVLayer):
    """Attention without its projections, from [q | k | v] to the heads' outputs.

    Queries and keys are normed (`q_norm`, `k_norm`), clipped to `±clip` along with the values,
    and then rotated by RoPE. A `window` counts the query's own token. With `sinks`, each head has a
    learned score (an attention sink) in its softmax, with no value; map it as `sinks`.

    Values have the size `value_dim`, by default `head_dim`. `v_norm_eps` gives each head's value an
    RMS norm without a weight. With `k_as_v` the input is [q | k], and the values are the keys
    before their norm and RoPE. With `kv_from`, an earlier layer, the input is q alone: this layer
    reads that layer's KV cache and stores nothing.

    An `indexer` chooses each query's keys: a module that returns the result of an `Indexer`.
    """

    kv_heads: int
    value_dim: int
    slopes: Tensor | None
    block_mask: Tensor | None
    _head_shard: HeadShard | None = None
    _held_kv_heads = slice(None)

    def __init__(
        self,
        heads: int,
        head_dim: int,
        *,
        kv_heads: int | None = None,
        qk_norm: QKNorm | None = None,
        clip: float | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        scoring: Scoring | None = None,
        sinks: bool = False,
        v_norm_eps: float | None = None,
        k_as_v: bool = False,
        kv_from: "PagedAttention | None" = None,
        value_dim: int | None = None,
        indexer: Module | None = None,
    ) -> None:
        super().__init__()
        if kv_from is not None and not isinstance(kv_from, PagedAttention):
            raise ArchzooError(f"kv_from takes an attention layer, not {type(kv_from).__name__}")
        if kv_heads is None:
            kv_heads = heads if kv_from is None else kv_from.kv_heads
        self.scoring = scoring = scoring or Scoring()
        if heads < 1 or kv_heads < 1 or heads % kv_heads:
            raise ArchzooError(f"{heads} attention heads cannot share {kv_heads} key/value heads")
        if value_dim is None:
            value_dim = head_dim if kv_from is None else kv_from.value_dim
        for name, size in ("head_dim", head_dim), ("value_dim", value_dim):
            if not 1 <= size <= MAX_PAGED_HEAD_DIM:
                raise Unsupported(f"{name} is {size}; it can be 1 to {MAX_PAGED_HEAD_DIM}")
        if k_as_v and value_dim != head_dim:
            raise ArchzooError(f"k_as_v needs values of the keys' size {head_dim}, not {value_dim}")
        for name, value in ("sliding window", window), ("clip", clip), ("cap", scoring.soft_cap):
            if value is not None and not value > 0:
                raise ArchzooError(f"attention's {name} must be positive, not {value}")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.value_dim, self.clip, self.window = value_dim, clip, window
        self.q_norm = None if qk_norm is None else qk_norm._build(heads, head_dim)
        self.k_norm = None if qk_norm is None or kv_from else qk_norm._build(kv_heads, head_dim)
        if v_norm_eps is not None:
            check_epsilon(v_norm_eps)
        self.v_norm_eps = None if v_norm_eps is None or kv_from else float(v_norm_eps)
        self._parts: Literal["qkv", "qk", "q"] = "q" if kv_from else "qk" if k_as_v else "qkv"
        if self._parts != "qkv" and self.q_norm and self.q_norm.weight.shape[-1] > head_dim:
            raise Unsupported("a QK norm over all heads does not work with k_as_v or kv_from")
        if kv_from is not None:
            self._read_from(kv_from)
        self.sinks = parameter(heads) if sinks else None
        self.rotary = rotary
        if rotary is not None:
            rotary._fit(head_dim)
        self.register_buffer("slopes", _slopes(scoring, heads), persistent=False)
        self.register_buffer("block_mask", _block_mask(scoring, heads), persistent=False)
        if self.block_mask is not None:
            self.max_positions = self.block_mask.shape[1] * scoring.block_size
        masked = any(rule is not None for rule in (window, self.slopes, self.block_mask))
        if indexer is not None and masked:
            raise Unsupported(
                "attention with an indexer cannot have a sliding window, slopes or a block mask"
            )
        self.indexer = indexer

    def forward(self, x: Stream) -> Stream:
        return self.attend(x)

    def attend(
        self,
        x: Stream,
        *,
        distance_bias: Stream | None = None,
        sinks: Stream | None = None,
        index: Stream | None = None,
    ) -> Stream:
        """From [q | k | v] to the heads' outputs, with scores that the tokens themselves set.

        `distance_bias` is [tokens, heads * extent]: for each query and head, what to add to the
        score of the key 0, 1, ... positions back. Keys further back get nothing. `sinks` is
        [tokens, heads], for a layer that has none of its own. `index` is the indexer's input.
        """
        step = expect(x, sum(self._widths().values()), self)
        if sinks is not None and (self.sinks is not None or sinks.shape[-1] != self.heads):
            raise ArchzooError(f"sinks must be [tokens, {self.heads}], for a layer with no others")
        if index is not None and not (distance_bias is None and sinks is None):
            raise Unsupported("attention with an indexer takes no distance_bias or sinks by token")
        scoring, rotary, by_position = self.scoring, self.rotary, self.scoring.query_scale
        query_scale = None
        if by_position is not None:
            query_scale = step.batch.once(by_position, lambda: by_position(x.positions).float())
        q_norm = None if self.q_norm is None else self.q_norm.spec()
        k_norm = None if self.k_norm is None else self.k_norm.spec()
        if (head_shard := self._head_shard) is None:
            qkv = x.tensor()
        elif q_norm and k_norm and q_norm.weight.shape[-1] > self.head_dim:
            qkv, q_norm, k_norm = head_shard.normed(x, q_norm, k_norm), None, None
        else:
            qkv = local_columns(x, head_shard.inputs)
        prep = QKPrep(
            q_norm,
            k_norm,
            self.clip,
            None if rotary is None else rotary._rotation(step),
            rotary is not None and rotary.spec.interleaved,
            query_scale,
            self.v_norm_eps,
            self._parts,
        )
        spec = AttentionSpec(
            self.heads if head_shard is None else head_shard.heads,
            self.kv_heads if head_shard is None else head_shard.kv_heads,
            self.head_dim,
            self.head_dim**-0.5 if scoring.scale is None else scoring.scale,
            self.window,
            scoring.soft_cap,
            self.slopes,
            self.block_mask,
            scoring.block_size,
            self.sinks if sinks is None else self._by_head(sinks, x, "sinks")[..., 0],
            None if distance_bias is None else self._by_head(distance_bias, x, "distance_bias"),
            self.value_dim,
            self._choose(index),
        )
        cache, batch = self._paged(step)
        if step.probes:
            self._probe(step, partial(prepare, qkv, prep, spec), spec)
        y = step.backend.attention(qkv, prep, spec, cache, batch)
        return sliced(x, y, None if head_shard is None else head_shard.outputs)

    def extra_repr(self) -> str:
        scale = self.scoring.scale
        options = {
            "scale": None if scale == self.head_dim**-0.5 else scale,
            "window": self.window,
            "clip": self.clip,
            "soft cap": self.scoring.soft_cap,
        }
        notes = [f"{name} {value:g}" for name, value in options.items() if value is not None]
        notes += [n for n in ("slopes", "block_mask", "sinks") if getattr(self, n) is not None]
        notes += [f"values of {self.value_dim}"] * (self.value_dim != self.head_dim)
        notes += ["value norm"] * (self.v_norm_eps is not None)
        notes += ["k as v"] * (self._parts == "qk")
        notes += [f"KV from {self._owner._path}"] * (self._kv_from is not None)
        return ", ".join([f"{self.heads} heads of {self.head_dim}, {self.kv_heads} kv", *notes])

    def _by_head(self, value: Stream, x: Stream, name: str) -> Tensor:
        """This rank's heads of a stream with some columns for each: [tokens, heads, columns]."""
        if not isinstance(value, Stream):
            raise ArchzooError(f"{name} must be a Stream; use h.like(tensor)")
        columns, rest = divmod(value.shape[-1], self.heads)
        if rest or not columns or value.shape[:-1] != x.shape[:-1]:
            raise ArchzooError(
                f"{name} must be [{x.shape[0]}, a multiple of {self.heads} heads], "
                f"not {list(value.shape)}"
            )
        partition = None if self._head_shard is None else self._head_shard.by_head(columns)
        return local_columns(value, partition).view(value.shape[0], -1, columns)

    def _probe(
        self, step: Step, prepared: Callable[[], tuple[Tensor, ...]], spec: AttentionSpec
    ) -> None:
        """Offer each probe the queries and keys. With `kv_from`, the keys are the source's."""
        source = step.batch.once((self._owner, "prepared"), lambda: prepared)

        def queries_and_keys() -> tuple[Tensor, Tensor, AttentionSpec]:
            q, k, _ = prepared()
            return q, k if self._kv_from is None else source()[1], spec

        for probe in step.probes:
            probe(self, queries_and_keys)

    def _choose(self, index: Stream | None) -> ChosenKeys | None:
        if (self.indexer is None) != (index is None):
            raise ArchzooError("attend() takes an `index` exactly if the layer has an indexer")
        if self.indexer is None:
            return None
        return chosen_keys(self.indexer(index), self.kv_heads, self._held_kv_heads)

    def _widths(self) -> dict[str, int]:
        """Of the parts of its input."""
        keys, values = self.kv_heads * self.head_dim, self.kv_heads * self.value_dim
        widths = {"q": self.heads * self.head_dim, "k": keys, "v": values}
        return {part: widths[part] for part in self._parts}

    def _read_from(self, source: "PagedAttention") -> None:
        if (self.kv_heads, self.head_dim) != (source.kv_heads, source.head_dim):
            raise ArchzooError(
                f"attention with {self.kv_heads} KV heads of {self.head_dim} cannot take kv_from "
                f"a layer with {source.kv_heads} of {source.head_dim}"
            )
        if self.value_dim != source.value_dim:
            raise ArchzooError(f"kv_from has values of {source.value_dim}, not {self.value_dim}")
        if (kept := source._owner.window) is not None and (self.window or kept + 1) > kept:
            raise ArchzooError(
                f"attention with window={self.window} cannot take kv_from a layer that keeps "
                f"only a window of {kept}"
            )
        vars(self)["_kv_from"] = source._owner

    def _cached(self) -> tuple[tuple[int, int], tuple[int, int]]:
        keys = self.kv_heads if self._head_shard is None else self._head_shard.kv_heads
        return (keys, self.head_dim), (keys, self.value_dim)

    def _uneven(self, ranks: int) -> str | None:
        keys = uneven(self.kv_heads, "key/value heads", ranks) if ranks % self.kv_heads else None
        return uneven(self.heads, "attention heads", ranks) or keys

    def _shard(self, sharder: Sharder) -> None:
        sizes = self.heads, self.kv_heads, self._widths().values(), self.value_dim
        self._head_shard = HeadShard.of(sharder, *sizes)
        queries = sharder.partition(self.heads)
        keys = sharder.partition((self.kv_heads, min(self.kv_heads, sharder.size)))
        for norm, partition in (self.q_norm, queries), (self.k_norm, keys):
            if norm is not None and norm.weight.ndim == 2:
                sharder.parameter(norm, "weight", partition)
                sharder.parameter(norm, "bias", partition)
        sharder.parameter(self, "sinks", queries)
        sharder.replicate(self.indexer)
        self._held_kv_heads = slice(keys.spans[0].whole.start, keys.spans[0].whole.stop)
        if self.slopes is not None:
            self.slopes = queries.take(self.slopes, 0)
        if self.block_mask is not None and len(self.block_mask) > 1:
            self.block_mask = queries.take(self.block_mask, 0)


class Attention(PagedAttention):
    """The whole sub-layer. Map `q`, `k`, `v` and `o`, and `q_norm` and `k_norm` if it has them.

    `bias` covers q, k and v, and also o unless `out_bias` says otherwise. With `k_as_v` there is
    no `v`, and with `kv_from` no `k`, `v` or `k_norm`.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        qk_norm: QKNorm | None = None,
        clip: float | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        scoring: Scoring | None = None,
        sinks: bool = False,
        v_norm_eps: float | None = None,
        k_as_v: bool = False,
        kv_from: "PagedAttention | None" = None,
        value_dim: int | None = None,
        indexer: Module | None = None,
    ) -> None:
        size = hidden // max(heads, 1) if head_dim is None else head_dim
        super().__init__(
            heads,
            size,
            kv_heads=kv_heads,
            qk_norm=qk_norm,
            clip=clip,
            rotary=rotary,
            window=window,
            scoring=scoring,
            sinks=sinks,
            v_norm_eps=v_norm_eps,
            k_as_v=k_as_v,
            kv_from=kv_from,
            value_dim=value_dim,
            indexer=indexer,
        )
        self.qkv = ColumnLinear(hidden, self._widths(), bias=bias)
        out_bias = bias if out_bias is None else out_bias
        self.o = RowLinear(heads * self.value_dim, hidden, bias=out_bias)

    def forward(self, x: Stream) -> Stream:
        return self.o(self.attend(self.qkv(x), index=None if self.indexer is None else x))

    def _shard(self, sharder: Sharder) -> None:
        super()._shard(sharder)
        assert self._head_shard is not None
        self.qkv._shard_outputs(sharder, self._head_shard.inputs)
        self.o._shard_inputs(sharder, self._head_shard.outputs)


def _slopes(scoring: Scoring, heads: int) -> Tensor | None:
    if scoring.slopes is None:
        return None
    if scoring.slopes.shape != (heads,):
        raise ArchzooError(f"slopes must be [{heads}], not {list(scoring.slopes.shape)}")
    return scoring.slopes.float().contiguous()


def _block_mask(scoring: Scoring, heads: int) -> Tensor | None:
    mask = scoring.block_mask
    if mask is None:
        return None
    square = mask.ndim == 3 and len(mask) in (1, heads) and mask.shape[1] == mask.shape[2]
    if not square or mask.dtype != torch.bool or scoring.block_size < 1:
        raise ArchzooError(
            f"block_mask must be bool [{heads} or 1, blocks, blocks] with a positive block_size, "
            f"not {mask.dtype} {list(mask.shape)} with {scoring.block_size}"
        )
    if not mask.diagonal(dim1=1, dim2=2).all():
        raise ArchzooError("block_mask must let every block see itself")
    return mask.contiguous()
