"""The experts that each token chose, kept by page, so that the prefix cache can give them too."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

ExpertIds = NDArray[np.int32]
"""[tokens, MoE layers, top_k]"""


class RoutedExperts:
    """One sequence's, from its admission to its preemption or end.

    Another sequence may share a page as soon as its step is planned. The page is filled when that
    step is read, which is before the other reads it.
    """

    def __init__(self, shape: tuple[int, int, int], shared: Sequence[ExpertIds] = ()) -> None:
        """`shape` is that of a page."""
        self._shape, self.pages = shape, list(shared)

    def grow(self, end: int) -> None:
        while len(self.pages) * self._shape[0] < end:
            self.pages.append(np.empty(self._shape, np.int32))

    def write(self, start: int, ids: ExpertIds) -> None:
        self.grow(end := start + len(ids))
        for view in self._views(start, end):
            view[:], ids = ids[: len(view)], ids[len(view) :]

    def read(self, start: int, end: int) -> ExpertIds:
        return np.concatenate(self._views(start, end))

    def _views(self, start: int, end: int) -> list[ExpertIds]:
        size = self._shape[0]
        firsts = range(start - start % size, end, size)
        return [self.pages[at // size][max(start - at, 0) : end - at] for at in firsts]
