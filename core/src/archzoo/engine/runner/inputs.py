"""A plan as index arrays, which reach the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Generic, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from archzoo.engine.runner.shared_prefixes import PrefixGroup
from archzoo.engine.scheduler import Plan
from archzoo.engine.sequence import NO_SLOT
from archzoo.kernels.batch import MAX_SEQUENCES, Array, Batch, BatchIndices, Shape
from archzoo.kernels.specs import SamplingBatch, cdiv

_ALIGN = 4
"""Every array starts on 16 bytes, so that a kernel is never compiled anew for an alignment."""
_SAMPLING_WORDS = 6


class _Views(Generic[Array]):
    """The arrays of one shape, cut from a flat buffer. Pages come last: their number varies."""

    def __init__(self, buffer: Array, shape: Shape, tables: int) -> None:
        self.fixed = 0

        def cut(size: int) -> Array:
            start = self.fixed
            self.fixed += cdiv(size, _ALIGN) * _ALIGN
            return buffer[start : start + size]

        rows, sequences = shape.rows, shape.sequences
        self.tokens: Array = cut(rows)
        self.last_rows: Array = cut(sequences)
        self.sampling: list[Array] = [cut(sequences) for _ in range(_SAMPLING_WORDS)]
        others = [(cut(rows), cut(sequences + 1)) for _ in range(tables - 1)]
        self.indices: BatchIndices[Array] = BatchIndices(
            positions=cut(rows),
            prompt_lengths=cut(rows),
            adapter_ids=cut(rows),
            slots=cut(rows),
            decoding=cut(1),
            links=cut(sequences),
            row_starts=cut(sequences + 1),
            lengths=cut(sequences),
            page_starts=cut(sequences + 1),
            states_in=cut(sequences),
            states_out=cut(sequences),
            group_starts=cut(sequences + 1),
            group_rows=cut(sequences),
            shared_pages=cut(sequences),
            pages=buffer[self.fixed :],
        )
        self.others: list[BatchIndices[Array]] = [
            replace(self.indices, slots=slots, page_starts=starts) for slots, starts in others
        ]


class Inputs(NamedTuple):
    """Views of the device buffer: the same addresses whenever the shape is the same."""

    tokens: Tensor
    last_rows: Tensor
    sampling: SamplingBatch
    batch: Batch
    graphed: bool = False
    """Whether they are padded, for a CUDA graph to run."""


class InputBuffers:
    """One buffer on the device, and two on the host: one is written while the other is sent."""

    def __init__(
        self, device: torch.device, rows: int, pages: int, page_size: int, tables: int = 1
    ) -> None:
        """`rows` is the most in a step, and `pages` the most in one table of a sequence."""
        size = (4 + tables) * (rows + _ALIGN) + (16 + tables) * (MAX_SEQUENCES + _ALIGN)
        size += tables * MAX_SEQUENCES * pages
        self.rows, self.tables, self.page_size = rows, tables, page_size
        self.max_length = pages * page_size
        self.another = partial(InputBuffers, device, rows, pages, page_size, tables)
        """Makes fresh buffers of the same sizes."""
        pinned = device.type == "cuda"
        self._device = torch.zeros(size, dtype=torch.int32, device=device)
        self._hosts = [
            torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=pinned) for _ in range(2)
        ]
        self._shape: Shape | None = None
        self.adapted = False
        """Whether any layer reads the rows' adapter ids."""

    def send(
        self,
        plan: Plan,
        shape: Shape,
        tokens: Sequence[int] | None = None,
        groups: Sequence[PrefixGroup] = (),
    ) -> Inputs:
        """Queue the copy. The step before last must have been read.

        `tokens` stand in for the sequences' own, in the form that `Backend.resolve_tokens` takes.
        """
        if shape != self._shape:
            self._on_hosts = [_Views(host.numpy(), shape, self.tables) for host in self._hosts]
            self._on_device = views = _Views(self._device, shape, self.tables)
            temperature, top_k, top_p, min_p, low, high = views.sampling
            floats = [field.view(torch.float32) for field in (temperature, top_p, min_p)]
            self._sampling = SamplingBatch(
                floats[0], top_k, floats[1], floats[2], low, high, views.indices.lengths
            )
            self._shape = shape
        self._hosts.reverse()
        self._on_hosts.reverse()
        host, device = self._on_hosts[0], self._on_device
        used = host.fixed + _write(plan, host, self.page_size)
        if shape.chained:
            _fill(host.indices.links, _links(plan), 0)
        if shape.state_links:
            _write_state_chains(plan, host.indices)
        if shape.cascade:
            _write_groups(groups, host.indices)
        if self.adapted:
            ids = [seq.adapter_id for seq, *_ in plan.chunks]
            sizes = [end - start for _, start, end, _ in plan.chunks]
            _fill(host.indices.adapter_ids, np.repeat(ids, sizes), 0)
        _fill(host.tokens, _tokens(plan) if tokens is None else tokens, 0)
        self._device[:used].copy_(self._hosts[0][:used], non_blocking=True)
        others = list(zip(device.others, host.others, strict=True))
        batch = Batch(shape, self.page_size, device.indices, host.indices, others)
        return Inputs(device.tokens, device.last_rows, self._sampling, batch)


def shape_of(plan: Plan) -> Shape:
    decodes, prefills = plan
    rows = len(decodes) + sum(chunk.end - chunk.start for chunk in prefills)
    longest = decodes[0].end if decodes else 0
    uneven = longest > 2048 and longest * len(decodes) > 3 * sum(chunk.end for chunk in decodes)
    chained = len({chunk.seq for chunk in decodes}) < len(decodes)
    shape = Shape(rows, len(plan.chunks), bool(decodes), bool(prefills), uneven, chained)
    stateful = chained and any(s.state_chain and end > len(s.tokens) for s, _, end, _ in decodes)
    return shape._replace(state_links=max(_links(plan))) if stateful else shape


def _write(plan: Plan, views: _Views[NDArray[np.int32]], page_size: int) -> int:
    """Fill the host's arrays, padding included, and return the number of pages."""
    indices, chunks = views.indices, plan.chunks
    count = len(chunks)
    sequences = [chunk.seq for chunk in chunks]
    ends = np.array([chunk.end for chunk in chunks], np.int32)
    sizes = ends - np.array([chunk.start for chunk in chunks], np.int32)
    row_ends = sizes.cumsum()
    page_counts = (ends + page_size - 1) // page_size
    page_starts = np.append(0, page_counts.cumsum())
    rows, pages = int(row_ends[-1]), int(page_starts[-1])

    indices.decoding[0] = len(plan.decodes)
    _fill(indices.lengths, ends, 0)
    _fill(views.last_rows, row_ends - 1, 0)
    indices.row_starts[0] = 0
    _fill(indices.row_starts[1:], row_ends, rows)
    _fill(indices.states_in, [seq.state_in for seq in sequences], NO_SLOT)
    _fill(indices.states_out, [seq.state_out for seq in sequences], NO_SLOT)

    positions = np.arange(rows) + (ends - row_ends).repeat(sizes)
    page_index, offset = np.divmod(positions, page_size)
    page_index += page_starts[:count].repeat(sizes)
    _fill(indices.positions, positions, 0)
    used, counts = 0, page_counts.tolist()
    for table, own in enumerate([indices, *views.others]):
        held = b"".join([seq.tables[table][:n] for seq, n in zip(sequences, counts, strict=True)])
        listed = indices.pages[used : used + pages]
        listed[:] = np.frombuffer(held, np.int32)
        _fill(own.page_starts, page_starts + used, used := used + pages)
        _fill(own.slots, listed[page_index] * page_size + offset, -1)
    _fill(indices.prompt_lengths, np.array([seq.rope_length for seq in sequences]).repeat(sizes), 1)

    words = np.frombuffer(b"".join([seq.sampling_words for seq in sequences]), np.int32).reshape(
        count, -1
    )
    for field, values in zip(views.sampling, words.T, strict=True):
        _fill(field, values, 0)
    return used


def _write_groups(groups: Sequence[PrefixGroup], indices: BatchIndices[NDArray[np.int32]]) -> None:
    rows, sizes = [row for group in groups for row in group.rows], [len(g.rows) for g in groups]
    _fill(indices.group_starts, np.cumsum([0, *sizes]), len(rows))
    _fill(indices.group_rows, rows, 0)
    indices.shared_pages[:] = 0
    indices.shared_pages[rows] = np.repeat([group.pages for group in groups], sizes)


def _write_state_chains(plan: Plan, indices: BatchIndices[NDArray[np.int32]]) -> None:
    for row, (link, chunk) in enumerate(zip(_links(plan), plan.decodes, strict=True)):
        if link:
            indices.states_in[row] = indices.states_out[row - 1]
            indices.states_out[row] = chunk.seq.state_chain[link - 1]


def _links(plan: Plan) -> list[int]:
    runs = groupby(chunk.seq for chunk in plan.decodes)
    return [link for _, run in runs for link, _ in enumerate(run)]


def _tokens(plan: Plan) -> NDArray[np.int32]:
    decoded = [
        seq.tokens[at] if at < len(seq.tokens) else ~seq.unread[at - len(seq.tokens)]
        for seq, at, _, _ in plan.decodes
    ]
    prompts = [seq.tokens[start:end] for seq, start, end, _ in plan.prefills]
    return np.frombuffer(b"".join([array("i", decoded), *prompts]), np.int32)


def _fill(
    target: NDArray[np.int32], values: NDArray[np.integer] | Sequence[int], padding: int
) -> None:
    target[: len(values)] = values
    target[len(values) :] = padding
