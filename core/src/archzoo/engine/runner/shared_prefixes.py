"""Which decoding sequences share leading pages, so that cascade attention reads them once."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from archzoo.engine.scheduler import Chunk

MIN_SAVED_TOKENS = 16384
"""A smaller saving does not pay for the two extra launches in each layer."""


class PrefixGroup(NamedTuple):
    pages: int
    rows: list[int]

    @property
    def saved_pages(self) -> int:
        return self.pages * (len(self.rows) - 1)


def prefix_groups(decodes: Sequence[Chunk], page_size: int) -> list[PrefixGroup]:
    """The disjoint groups that save the most reads, or none if they would save too little.

    Only the first page table is compared. It has no sliding window unless all tables have one, and
    sequences that share its pages have the same tokens there.
    """
    if (total := sum(chunk.end for chunk in decodes)) <= MIN_SAVED_TOKENS:
        return []
    tables = [chunk.seq.tables[0] for chunk in decodes]
    if len({table[0] for table in tables}) == len(tables):
        return []
    full = [chunk.start // page_size for chunk in decodes]
    groups = _best(
        [table[:count] for table, count in zip(tables, full, strict=True)], range(len(tables))
    )
    saved = page_size * sum(group.saved_pages for group in groups)
    return groups if saved >= max(MIN_SAVED_TOKENS, total // 4) else []


def _best(tables: Sequence["array[int]"], rows: Sequence[int]) -> list[PrefixGroup]:
    """One group of these rows or, if it saves more, the best groups of each diverging branch."""
    low, high = min(tables[row] for row in rows), max(tables[row] for row in rows)
    common = next((i for i, page in enumerate(low) if page != high[i]), len(low))
    branches = defaultdict[int, list[int]](list)
    for row in rows:
        if common < len(tables[row]):
            branches[tables[row][common]].append(row)
    parts = [part for own in branches.values() if len(own) > 1 for part in _best(tables, own)]
    whole = PrefixGroup(common, list(rows))
    return [whole] if common and whole.saved_pages >= sum(p.saved_pages for p in parts) else parts
