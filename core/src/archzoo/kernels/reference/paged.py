"""A plugin's tensors in the paged cache, and the choice of keys, in plain torch."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import ChosenKeys, TopK

QUERY_TILE = 64
"""Rows in one call of a plugin's reference, which bounds the memory for its scores."""


def store_rows(x: Tensor, pool: Tensor, every: int, batch: Batch) -> None:
    host = batch.host
    rows = np.flatnonzero((host.slots >= 0) & ((host.positions + 1) % every == 0))
    pages, offsets = np.divmod(host.slots[rows], batch.page_size)
    pool[_index(pages, pool), _index(offsets // every, pool)] = x[_index(rows, x)]


def gather(pool: Tensor, every: int, batch: Batch, sequence: int, entries: range) -> Tensor:
    """Some of one sequence's entries: [entries, width]."""
    positions = (np.arange(entries.start, entries.stop) + 1) * every - 1
    index, offsets = np.divmod(positions, batch.page_size)
    pages = batch.host.pages[batch.host.page_starts[sequence] + index]
    return pool[_index(pages, pool), _index(offsets // every, pool)]


def runs(batch: Batch, rows: range, most: int) -> Iterator[tuple[int, slice, range]]:
    """The sequence, the rows and their positions, for runs of up to `most` of these rows."""
    starts = batch.host.row_starts.clip(rows.start, rows.stop).tolist()
    for sequence, (start, end) in enumerate(pairwise(starts)):
        for row in range(start, end, most):
            count, position = min(most, end - row), int(batch.host.positions[row])
            yield sequence, slice(row, row + count), range(position, position + count)


def top_keys(scores: Tensor, lengths: Tensor, rule: TopK, out: Tensor) -> None:
    lengths = lengths[:, None, None]
    counts, width = rule.candidates(lengths), scores.shape[-1]
    later = torch.arange(width, device=scores.device) >= counts
    order = scores.masked_fill(later, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    best = order[..., : rule.top_k].sort().values
    out.fill_(-1)
    out[..., : best.shape[-1]] = best.masked_fill(best >= counts, -1)
    if rule.keep_tail:
        tail = torch.where(lengths % rule.block > 0, counts, -1).expand(-1, rule.heads, 1)
        out.scatter_(-1, counts.clamp(max=rule.top_k).long().expand_as(tail), tail)


def chosen_mask(chosen: ChosenKeys, keys: Tensor) -> Tensor:
    """Bool [sequences, heads or 1, queries, keys], from key positions [sequences, keys]."""
    ids = chosen.ids.unflatten(0, (len(keys), -1)).transpose(1, 2).long()
    blocks = keys // chosen.rule.block
    # Sparse attention has no window, so the positions count from 0. The last column takes the -1s.
    marks = ids.new_zeros(*ids.shape[:-1], keys.shape[1] + 1, dtype=torch.bool)
    marks.scatter_(-1, ids.where(ids >= 0, keys.shape[1]), True)
    seen: Tensor = marks.gather(-1, blocks[:, None, None].expand(*ids.shape[:-1], -1))
    return seen


def _index(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(like.device)
