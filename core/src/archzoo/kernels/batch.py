"""One step's ragged batch: the attention metadata. A row is one token of the step."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_SEQUENCES = 256
"""The most sequences in one step."""
FEW_GROUPS = 4

Array = TypeVar("Array", Tensor, NDArray[np.int32])
T = TypeVar("T")


class Shape(NamedTuple):
    """All that a kernel launch may depend on. Under a CUDA graph, the sizes are padded."""

    rows: int
    sequences: int
    decodes: bool
    prefills: bool
    uneven: bool = False
    """Whether some decoding sequence is far longer than the rest."""
    chained: bool = False
    """Whether several decode rows continue one request, as in a speculative verify step."""
    cascade: bool = False
    """Whether groups of decoding sequences share leading pages, which a backend may read once."""
    state_links: int = 0
    """If chained rows have recurrent state, the most that follow one request's first."""
    few_groups: bool = False
    """Whether a cascade has at most `FEW_GROUPS` groups."""


@dataclass(frozen=True)
class BatchIndices(Generic[Array]):
    """Int32 index arrays. Decoding sequences come first, with one row each.

    A padding row has slot -1; a padding sequence has no rows and length 0.
    """

    positions: Array  # [rows]
    prompt_lengths: Array  # [rows] of the row's request
    adapter_ids: Array  # [rows] of the row's request, while there are named adapters; 0 is none
    slots: Array  # [rows] the slot mapping: where the row's key and value go
    decoding: Array  # [1] how many sequences decode
    links: Array  # [sequences] if chained: how many just before it continue the same request
    row_starts: Array  # [sequences + 1]
    lengths: Array  # [sequences] keys to attend to, this step's included
    page_starts: Array  # [sequences + 1] into `pages`
    pages: Array  # each sequence's pages, one after another
    states_in: Array  # [sequences] the slot that holds its recurrent state; -1 to start from zeros
    states_out: Array  # [sequences] the slot that takes the new state; -1 for padding
    group_starts: Array  # [sequences + 1] if cascade: each group's range of `group_rows`
    group_rows: Array  # [sequences] if cascade: the groups' sequences
    shared_pages: Array  # [sequences] if cascade: the pages that it shares with its group, or 0


@dataclass
class Batch:
    """A step's indices on the device, and their copy on the host for backends that plan there.

    No sequence reads a state slot that another writes in the same step, but for chained ones: each
    reads what the one before it writes, so a kernel runs them through `by_link`.
    """

    shape: Shape
    page_size: int
    device: BatchIndices[Tensor]
    host: BatchIndices[NDArray[np.int32]]
    others: Sequence[tuple[BatchIndices[Tensor], BatchIndices[NDArray[np.int32]]]] = ()
    """The indices of further KV cache groups, which differ in `slots` and `page_starts` alone."""
    max_length: int | None = None
    """Set if a CUDA graph runs the step: the longest that a sequence can be in any replay."""
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def longest(self) -> int:
        """A bound on the sequences' lengths, which a launch may depend on."""
        return self.max_length or int(self.host.lengths.max())

    def by_row(self) -> tuple[Tensor, Tensor]:
        """Where each row's sequence has its pages, and its position plus one (0 for padding)."""
        at = self.device
        if not self.shape.prefills:
            return at.page_starts[:-1], at.lengths

        def compute() -> tuple[Tensor, Tensor]:
            rows = torch.arange(self.shape.rows, dtype=torch.int32, device=at.slots.device)
            sequences = torch.searchsorted(at.row_starts[1:], rows, right=True)
            return at.page_starts[sequences], (at.positions + 1) * (at.slots >= 0)

        return self.once("by row", compute)

    def through(self, table: int) -> "Batch":
        """The batch with the page table of one KV cache group."""
        if not table:
            return self
        device, host = self.others[table - 1]
        view = partial(replace, self, device=device, host=host, others=(), _memo={})
        return self.once(("table", table), view)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share one result between the layers of a step."""
        if key not in self._memo:
            self._memo[key] = compute()
        result: T = self._memo[key]
        return result
