"""A plugin's own tensors in the paged cache, and the operations that read them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.errors import ArchzooError
from archzoo.kernels.batch import Batch
from archzoo.kernels.reference import paged
from archzoo.kernels.specs import Paged
from archzoo.layers.parallel.sharding import Shardable
from archzoo.layers.stateful import StatefulLayer
from archzoo.layers.stream import Stream, expect


class PagedMemory(NamedTuple):
    pool: Tensor
    """[pages, entries in a page, width]"""
    table: int


class TokenCache(StatefulLayer):
    """Keeps a stream's rows in the paged cache. Pass its result to a `PagedOp` or an `Indexer`.

    With `every`, only the row of each group's last token is kept: entry `j` is that of position
    `(j + 1) * every - 1`. With a `window`, only so many of the latest tokens may be read, the
    query's own included. It has the model's dtype, and under TP every rank holds all of it.
    """

    def __init__(self, width: int, *, every: int = 1, window: int | None = None) -> None:
        super().__init__()
        check_sizes(self, width=width, every=every, window=1 if window is None else window)
        if window is not None and every > 1:
            raise ArchzooError("a TokenCache takes a window or `every`, not both")
        self.width, self.every, self.window = width, every, window

    def forward(self, x: Stream) -> Stream:
        step, rows = expect(x, self.width, self), x.tensor()
        memory: PagedMemory = self._claim(step)
        batch = step.batch.through(memory.table)
        step.backend.store_rows(rows, memory.pool, self.every, batch)
        return Cached(x, self, memory.pool, batch)

    def extra_repr(self) -> str:
        window = "" if self.window is None else f", window {self.window}"
        return f"{self.width}{f', every {self.every}' * (self.every > 1)}{window}"


class Cached(Stream):
    """The rows that a `TokenCache` has just stored, with the way to the earlier ones."""

    def __init__(self, x: Stream, layer: TokenCache, pool: Tensor, batch: Batch) -> None:
        super().__init__(x._step, x.shape, x.tensor())
        self._layer, self._pool, self._batch = layer, pool, batch

    def _entries(self, sequence: int, positions: range) -> Tensor:
        """Those that the queries at these positions may read."""
        layer = self._layer
        first = 0 if layer.window is None else max(positions.start + 1 - layer.window, 0)
        entries = range(first, positions.stop // layer.every)
        return paged.gather(self._pool, layer.every, self._batch, sequence, entries)

    def _for_kernels(self, rows: slice) -> Paged:
        batch, every = self._batch, self._layer.every
        starts, lengths = (index[rows] for index in batch.by_row())
        exact = self._step.backend.deterministic  # then one variant of a kernel serves all steps
        indices = batch.device.pages, starts, lengths, batch.page_size
        return Paged(self._pool, *indices, every, batch.shape.prefills or exact, exact)


class CacheReader(Shardable):
    """A layer whose code takes streams, some of which come from a `TokenCache`."""

    @property
    def _captures(self) -> bool:
        return callable(getattr(type(self), "kernel", None))

    def reference(self, *tensors: Any) -> Tensor:
        raise ArchzooError(f"{type(self).__name__} must define reference(), in plain torch")

    def _inputs(self, streams: Sequence[Stream]) -> list[Tensor | Cached]:
        if not all(isinstance(x, Stream) for x in streams):
            raise ArchzooError(f"{type(self).__name__} takes only Streams; use h.like(tensor)")
        pairs = zip(streams, self._local_inputs(*streams), strict=True)
        for x, parts in zip(streams, self.sharding.inputs if self.sharding else (), strict=False):
            if isinstance(x, Cached) and any(heads.count > 1 for heads in parts):
                raise ArchzooError(
                    f"{type(self).__name__}'s sharding splits a TokenCache, but every rank holds "
                    f"all of it; state that input as Heads(1, {x.shape[1]})"
                )
        return [x if isinstance(x, Cached) else tensor for x, tensor in pairs]

    def _uses_kernel(self, x: Stream) -> bool:
        has_reference = type(self).reference is not CacheReader.reference
        return has_reference and self._captures and x._step.backend.runs_kernels


class PagedOp(CacheReader):
    """An `Op` that reads a `TokenCache`: call it with streams, and with what such caches return.

    `reference` runs for one sequence. It gets the next rows of each stream, and each cache's
    entries [entries, width] up to the last of those rows, from the oldest that the first may read.
    Its last argument is the rows' positions, and it must mask what a row may not read.

    Define `kernel`, and it runs in its place wherever Triton does, inside CUDA graphs. It gets all
    rows of each stream, and a `Paged` for each cache. Both return [rows, width].
    """

    kernel: Callable[..., Tensor]

    def forward(self, x: Stream, *more: Stream) -> Stream:
        run = self._launch if self._uses_kernel(x) else self._by_sequence
        compute = partial(run, x, self._inputs([x, *more]))
        return self._output(x, x._step.backend.custom(type(self).__name__, compute))

    def _launch(self, x: Stream, inputs: Sequence[Tensor | Cached]) -> Tensor:
        y = self.kernel(*kernel_arguments(inputs, slice(None)))
        return self._checked(y, x.shape[0], "kernel")

    def _by_sequence(self, x: Stream, inputs: Sequence[Tensor | Cached]) -> Tensor:
        outputs = [
            self._checked(self.reference(*arguments()), len(positions), "reference")
            for _, positions, arguments in reference_calls(x, inputs, range(x.shape[0]))
        ]
        return torch.cat(outputs)

    def _checked(self, y: object, rows: int, method: str) -> Tensor:
        if not isinstance(y, Tensor) or y.shape[:-1] != (rows,):
            found = list(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise ArchzooError(
                f"{type(self).__name__}.{method} must return [{rows}, width], not {found}"
            )
        return y


def kernel_arguments(inputs: Sequence[Tensor | Cached], rows: slice) -> list[Tensor | Paged]:
    return [x._for_kernels(rows) if isinstance(x, Cached) else x[rows] for x in inputs]


def reference_calls(
    x: Stream, inputs: Sequence[Tensor | Cached], rows: range
) -> Iterator[tuple[slice, range, Callable[[], list[Tensor]]]]:
    """For each run of one sequence's rows: the rows, their positions, and a reference's arguments.

    For batch invariance a run is one row, whose position then fixes every shape.
    """
    step = x._step

    def arguments(sequence: int, run: slice, positions: range) -> list[Tensor]:
        # A copy has the same alignment wherever the rows were.
        own = [
            x._entries(sequence, positions) if isinstance(x, Cached) else x[run].clone()
            for x in inputs
        ]
        return [*own, step.batch.device.positions[run]]

    most = 1 if step.backend.deterministic else paged.QUERY_TILE
    for sequence, run, positions in paged.runs(step.batch, rows, most):
        yield run, positions, partial(arguments, sequence, run, positions)


def check_sizes(layer: object, **sizes: int) -> None:
    for name, size in sizes.items():
        if type(size) is not int or not 0 < size < 2**31:
            raise ArchzooError(f"{type(layer).__name__}'s {name} must be positive, not {size!r}")
