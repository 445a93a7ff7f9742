"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

from collections.abc import Callable, Sequence

from torch import Tensor

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.reference.mla import absorb
from archzoo.kernels.specs import Latent
from archzoo.layers.attention import MAX_HEAD_DIM
from archzoo.layers.indexer import chosen_keys
from archzoo.layers.linear import ColumnLinear, Linear, RowLinear
from archzoo.layers.module import Module, parameter
from archzoo.layers.norm import RMSNorm
from archzoo.layers.parallel.partition import Partition, Sharder, uneven
from archzoo.layers.parallel.streams import local_columns, sliced
from archzoo.layers.rotary import Rotary
from archzoo.layers.stateful import KVLayer
from archzoo.layers.stream import Stream, expect

MAX_RANK, MAX_INDEXED_RANK, MAX_ROTARY_DIM = 1024, 512, 128


class LatentAttention(KVLayer):
    """Multi-head latent attention, which caches `kv_rank + rotary_dim` values for each token.

    `kv_a` gives a latent vector and one RoPE key for all heads. From the latent, normed by
    `kv_norm`, `kv_b` gives each head the `plain_dim` NoPE values of its key, then its value.
    A head's query is [NoPE | RoPE], from `q`, or with a `q_rank` from `q_a`, `q_norm` and `q_b`.
    Map those and `o`. `bias` covers `q_a`, `kv_a` and `o`, and `eps` is the two norms'. `scale` is
    on `q·k`; by default `(plain_dim + rotary_dim) ** -0.5`.

    With `rotary=None` the RoPE parts are not rotated, and `rotary_dim` may be 0. `window` and
    `sinks` are as in `Attention`, and `query_scale` as in `Scoring`. An `indexer` chooses each
    query's keys. It is called with the input and, with a `q_rank`, the output of `q_norm`.
    """

    _head_partition: Partition | None = None

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        kv_rank: int,
        plain_dim: int,
        rotary_dim: int,
        value_dim: int,
        rotary: Rotary | None,
        q_rank: int | None = None,
        scale: float | None = None,
        eps: float = 1e-6,
        bias: bool = False,
        window: int | None = None,
        sinks: bool = False,
        query_scale: Callable[[Tensor], Tensor] | None = None,
        indexer: Module | None = None,
    ) -> None:
        super().__init__()
        for name, size, least, most in (
            ("kv_rank", kv_rank, 1, MAX_RANK if indexer is None else MAX_INDEXED_RANK),
            ("plain_dim", plain_dim, 1, MAX_HEAD_DIM),
            ("rotary_dim", rotary_dim, int(rotary is not None), MAX_ROTARY_DIM),
            ("value_dim", value_dim, 1, MAX_HEAD_DIM),
        ):
            if not least <= size <= most:
                raise Unsupported(
                    f"latent attention's {name} is {size}; it can be {least} to {most}"
                )
        if window is not None and window < 1:
            raise ArchzooError(f"attention's sliding window must be positive, not {window}")
        if window is not None and indexer is not None:
            raise Unsupported("attention with an indexer cannot have a sliding window")
        if rotary is not None:
            rotary._fit(rotary_dim)
            if rotary.width != rotary_dim:
                raise ArchzooError(
                    f"RoPE must rotate all of rotary_dim={rotary_dim}, not {rotary.width}"
                )
        self.heads, self.q_rank, self.kv_rank = heads, q_rank, kv_rank
        self.plain_dim, self.rotary_dim, self.value_dim = plain_dim, rotary_dim, value_dim
        self.scale = (plain_dim + rotary_dim) ** -0.5 if scale is None else scale
        self.rotary, self.window, self.query_scale = rotary, window, query_scale
        self.sinks = parameter(heads) if sinks else None
        queries, cached = heads * (plain_dim + rotary_dim), kv_rank + rotary_dim
        if q_rank is None:
            self.q = ColumnLinear(hidden, queries)
            self.kv_a = ColumnLinear(hidden, cached, bias=bias)
        else:
            self.qkv_a = ColumnLinear(hidden, {"q_a": q_rank, "kv_a": cached}, bias=bias)
            self.q_norm = RMSNorm(q_rank, eps)
            self.q_b = ColumnLinear(q_rank, queries)
        self.kv_norm = RMSNorm(kv_rank, eps)
        self.kv_b = Linear(kv_rank, heads * (plain_dim + value_dim), False)
        self.o = RowLinear(heads * value_dim, hidden, bias=bias)
        self.indexer = indexer

    def forward(self, x: Stream, gate: Stream | None = None) -> Stream:
        """`gate` multiplies the heads' outputs before `o`: a column for each value or each head."""
        inputs = [x]
        if self.q_rank is None:
            q, kv = self.q(x), self.kv_a(x).tensor()
        else:
            both = self.qkv_a(x).tensor()
            inputs.append(self.q_norm(x.like(both[:, : self.q_rank])))
            q, kv = self.q_b(inputs[1]), both[:, self.q_rank :]
        return self.o(self._attend(q, kv, gate, inputs))

    def attend(
        self, q: Stream, kv: Stream, *, gate: Stream | None = None, index: Sequence[Stream] = ()
    ) -> Stream:
        """For a subclass's own `forward`: from the queries and `kv_a`'s output to `o`'s input.

        `index` holds the indexer's arguments.
        """
        expect(q, self.heads * (self.plain_dim + self.rotary_dim), self)
        expect(kv, self.kv_rank + self.rotary_dim, self)
        return self._attend(q, kv.tensor(), gate, index)

    def _attend(
        self, x: Stream, kv: Tensor, gate: Stream | None, index: Sequence[Stream]
    ) -> Stream:
        q = local_columns(x, (self.q if self.q_rank is None else self.q_b)._partition)
        step, rotary, by_position = x._step, self.rotary, self.query_scale
        spec = Latent(
            q.shape[1] // (self.plain_dim + self.rotary_dim),
            self.plain_dim,
            self.rotary_dim,
            self.value_dim,
            self.scale,
            self.kv_norm.spec(),
            None if rotary is None else rotary._rotation(step),
            rotary is not None and rotary.spec.interleaved,
            self.kv_b.weight,
            self.kv_b.lora and self.kv_b.lora[:2],
            self.window,
            self.sinks,
            by_position and step.batch.once(by_position, lambda: by_position(x.positions).float()),
            None if gate is None else self._local_gate(gate),
            None if self.indexer is None else chosen_keys(self.indexer(*index), 1),
        )
        for probe in step.probes:
            probe(self, lambda: absorb(q, kv, spec)[:3])
        attended = step.backend.latent_attention(q, kv, spec, *self._paged(step))
        return sliced(x, attended, self.o._partition)

    def extra_repr(self) -> str:
        key = f"{self.plain_dim} + {self.rotary_dim} {'rotary' if self.rotary else 'shared'}"
        notes = [f"{self.heads} heads of {key}, values of {self.value_dim}, scale {self.scale:g}"]
        notes += [f"window {self.window}"] * (self.window is not None)
        return ", ".join(notes + ["sinks"] * (self.sinks is not None))

    def _local_gate(self, gate: Stream) -> Tensor:
        partitions = {self.heads: self._head_partition, self.o.inputs: self.o._partition}
        if not isinstance(gate, Stream) or gate.shape[-1] not in partitions:
            found = gate.shape[-1] if isinstance(gate, Stream) else type(gate).__name__
            raise ArchzooError(
                f"{type(self).__name__}'s gate must be a Stream of width {self.heads} or "
                f"{self.o.inputs}, not {found}"
            )
        return local_columns(gate, partitions[gate.shape[-1]])

    def _cached(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (1, self.kv_rank + self.rotary_dim), (1, 0)

    def _uneven(self, ranks: int) -> str | None:
        return uneven(self.heads, "attention heads", ranks)

    def _shard(self, sharder: Sharder) -> None:
        """By head. The latent vectors, their KV cache and any indexer are on every rank."""
        sharder.replicate(self.kv_a if self.q_rank is None else self.qkv_a, self.indexer)
        for linear in self.q if self.q_rank is None else self.q_b, self.kv_b:
            linear._shard_outputs(sharder, sharder.partition(linear.outputs))
        self.o._shard_inputs(sharder, sharder.partition(self.o.inputs))
        self._head_partition = sharder.partition(self.heads)
        sharder.parameter(self, "sinks", self._head_partition)
