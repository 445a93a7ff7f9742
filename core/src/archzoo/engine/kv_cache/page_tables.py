"""A sequence's page tables: one for each KV cache group, all drawing on one pool."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence

from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.sequence import SequenceState
from archzoo.kernels.specs import cdiv

_MAX_OVERCOMMIT = 32
"""With sliding windows, a sequence may be this many times the cache's size. It bounds a table."""

PageHash = Callable[[int], bytes]
"""From a page's number in a sequence to its hash."""


class PageTables:
    """A table with a sliding window frees the pages that the window has left.

    Their entries then repeat the oldest page still held, which is full. So a kernel that reads a
    little past the window, and masks what it read, never meets unwritten memory.
    """

    def __init__(self, pages: int, page_size: int, windows: Sequence[int | None]) -> None:
        self.pool = PagePool(pages)
        self.page_size, self.windows = page_size, windows
        self._windowed = sum(window is not None for window in windows)

    def reset(self) -> None:
        """Free every page, and empty the prefix cache."""
        self.pool = PagePool(self.pool.count)

    def pages_for(self, tokens: int) -> int:
        return cdiv(tokens, self.page_size)

    def footprint(self, length: int) -> int:
        """The fewest pages with which a sequence can be brought to this length."""
        whole = self.pages_for(length)
        return sum(
            whole if window is None else min(whole, max(self.pages_for(window - 1), 1) + 1)
            for window in self.windows
        )

    def longest(self) -> int:
        """The longest sequence that the pool can serve."""
        counts = range(1, _MAX_OVERCOMMIT * self.pool.count // len(self.windows) + 1)
        fits = bisect_right(
            counts, self.pool.count, key=lambda n: self.footprint(n * self.page_size)
        )
        return fits * self.page_size

    def held(self, seq: SequenceState) -> int:
        return sum(map(len, seq.tables)) - sum(seq.dropped)

    def cached_prefix(self, page_hash: PageHash, most: int) -> int:
        """How many leading pages the pool has for the tables without a window."""
        tables = [table for table, window in enumerate(self.windows) if window is None]
        return next((i for i in range(most) if not self._has(page_hash, tables, i)), most)

    def has_windows(self, page_hash: PageHash, count: int) -> bool:
        """Whether the pool has all that the windows need, to go on after `count` pages."""
        return all(
            self._has(page_hash, [table], index)
            for table, window in enumerate(self.windows)
            if window is not None
            for index in reversed(
                range(self._first_in_window(window, count * self.page_size), count)
            )
        )

    def open(self, seq: SequenceState, page_hash: PageHash, count: int) -> None:
        """Start a sequence's tables with `count` pages that the pool is known to have."""
        seq.computed, seq.published = count * self.page_size, count
        seq.dropped = [self._first_in_window(window, seq.computed) for window in self.windows]
        seq.tables = []
        for table, oldest in enumerate(seq.dropped):
            pages = [self.pool.share(_in_table(page_hash(i), table)) for i in range(oldest, count)]
            seq.tables.append(array("i", pages[:1] * oldest + pages))

    def grow(self, seq: SequenceState, end: int) -> int:
        """Take pages up to `end`, or as near as the pool allows, and return how far they reach.

        A table without a window takes those of the sequence's whole length, or nothing is taken.
        """
        if self._windowed:
            self._slide(seq)
        elif len(seq.tables[0]) * self.page_size >= seq.length:
            return end
        tables = list(zip(seq.tables, self.windows, strict=True))
        whole, spare = self.pages_for(seq.length), self.pool.available
        spare -= sum(max(whole - len(pages), 0) for pages, window in tables if window is None)
        if self._windowed:
            have = next(len(pages) for pages, window in tables if window is not None)
            end = min(end, (have + spare // self._windowed) * self.page_size)
        if spare < 0 or end <= seq.computed:
            return seq.computed
        for pages, window in tables:
            self._extend(pages, whole if window is None else self.pages_for(end))
        return end

    def reserve(self, seq: SequenceState, length: int) -> bool:
        """Give a running sequence the pages for `length` tokens, if they are free."""
        count = self.pages_for(length)
        if sum(max(count - len(pages), 0) for pages in seq.tables) > self.pool.available:
            return False
        for pages in seq.tables:
            self._extend(pages, count)
        return True

    def publish(self, seq: SequenceState, page_hash: PageHash, count: int) -> None:
        """Offer the first `count` pages for reuse."""
        for table, pages in enumerate(seq.tables):
            for index in range(max(seq.published, seq.dropped[table]), count):
                self.pool.publish(pages[index], _in_table(page_hash(index), table))
        seq.published = count

    def release(self, seq: SequenceState) -> None:
        # Page by page across the tables, so that what stays longest in the pool is of use.
        self.pool.release(
            [
                pages[index]
                for index in range(max(map(len, seq.tables), default=0))
                for pages, oldest in zip(seq.tables, seq.dropped, strict=True)
                if oldest <= index < len(pages)
            ]
        )

    def _slide(self, seq: SequenceState) -> None:
        for table, (pages, window) in enumerate(zip(seq.tables, self.windows, strict=True)):
            oldest = self._first_in_window(window, seq.computed)
            if oldest > seq.dropped[table]:
                self.pool.release(pages[seq.dropped[table] : oldest][::-1])
                pages[:oldest] = pages[oldest : oldest + 1] * oldest
                seq.dropped[table] = oldest

    def _first_in_window(self, window: int | None, position: int) -> int:
        """The first page that a table must hold for a query at this position."""
        if window is None:
            return 0
        return max(0, (position - max(window - 1, self.page_size)) // self.page_size)

    def _extend(self, pages: "array[int]", count: int) -> None:
        pages.extend(self.pool.take() for _ in range(count - len(pages)))

    def _has(self, page_hash: PageHash, tables: Sequence[int], index: int) -> bool:
        return all(_in_table(page_hash(index), table) in self.pool for table in tables)


def _in_table(page_hash: bytes, table: int) -> bytes:
    return page_hash + bytes([table])
