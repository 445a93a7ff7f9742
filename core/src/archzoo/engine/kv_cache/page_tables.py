"""A request's page tables: one for each group of layers, all drawing on one pool."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence

from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.request import Request

_STRETCH = 32
"""Windows let a request be at most this many times the cache's size, which bounds its tables."""

Key = Callable[[int], bytes]
"""From a page's number in a request to the digest of all that it depends on."""


class Tables:
    """A table with a window gives back the pages that the window has left.

    Their entries then repeat the oldest page still held, which is full. So a kernel that reads a
    little past the window, and masks what it read, never meets unwritten memory.
    """

    def __init__(self, pages: int, page_size: int, windows: Sequence[int | None]) -> None:
        self.pool = PagePool(pages)
        self.page_size, self.windows = page_size, windows
        self._windowed = sum(window is not None for window in windows)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def footprint(self, length: int) -> int:
        """The fewest pages with which a request can be brought to this length."""
        whole = self.pages_for(length)
        return sum(
            whole if window is None else min(whole, max(self.pages_for(window - 1), 1) + 1)
            for window in self.windows
        )

    def longest(self) -> int:
        """The longest request that the pool can serve."""
        counts = range(1, _STRETCH * self.pool.count // len(self.windows) + 1)
        fits = bisect_right(
            counts, self.pool.count, key=lambda n: self.footprint(n * self.page_size)
        )
        return fits * self.page_size

    def held(self, request: Request) -> int:
        return sum(map(len, request.tables)) - sum(request.dropped)

    def whole_prefix(self, key: Key, most: int) -> int:
        """How many leading pages the pool has for the tables without a window."""
        tables = [table for table, window in enumerate(self.windows) if window is None]
        return next((i for i in range(most) if not self._has(key, tables, i)), most)

    def has_windows(self, key: Key, count: int) -> bool:
        """Whether the pool has all that the windows need, to go on after `count` pages."""
        return all(
            self._has(key, [table], index)
            for table, window in enumerate(self.windows)
            if window is not None
            for index in reversed(range(self._oldest(window, count * self.page_size), count))
        )

    def open(self, request: Request, key: Key, count: int) -> None:
        """Start a request's tables with `count` pages that the pool is known to have."""
        request.computed, request.published = count * self.page_size, count
        request.dropped = [self._oldest(window, request.computed) for window in self.windows]
        request.tables = []
        for table, oldest in enumerate(request.dropped):
            pages = [self.pool.share(_named(key(i), table)) for i in range(oldest, count)]
            request.tables.append(array("i", pages[:1] * oldest + pages))

    def grow(self, request: Request, end: int) -> int:
        """Take pages up to `end`, or as near as the pool allows, and return how far they reach.

        A table without a window takes those of the request's whole length, or nothing is taken.
        """
        if self._windowed:
            self._slide(request)
        elif len(request.tables[0]) * self.page_size >= request.length:
            return end
        tables = list(zip(request.tables, self.windows, strict=True))
        whole, spare = self.pages_for(request.length), self.pool.available
        spare -= sum(max(whole - len(pages), 0) for pages, window in tables if window is None)
        if self._windowed:
            have = next(len(pages) for pages, window in tables if window is not None)
            end = min(end, (have + spare // self._windowed) * self.page_size)
        if spare < 0 or end <= request.computed:
            return request.computed
        for pages, window in tables:
            self._extend(pages, whole if window is None else self.pages_for(end))
        return end

    def reserve(self, request: Request, length: int) -> bool:
        count = self.pages_for(length)
        if sum(max(count - len(pages), 0) for pages in request.tables) > self.pool.available:
            return False
        for pages in request.tables:
            self._extend(pages, count)
        return True

    def publish(self, request: Request, key: Key, count: int) -> None:
        """Offer the first `count` pages for reuse."""
        for table, pages in enumerate(request.tables):
            for index in range(max(request.published, request.dropped[table]), count):
                self.pool.publish(pages[index], _named(key(index), table))
        request.published = count

    def release(self, request: Request) -> None:
        # Page by page across the tables, so that what stays longest in the pool is of use.
        self.pool.release(
            [
                pages[index]
                for index in range(max(map(len, request.tables), default=0))
                for pages, oldest in zip(request.tables, request.dropped, strict=True)
                if oldest <= index < len(pages)
            ]
        )
        request.forget()

    def _slide(self, request: Request) -> None:
        for table, (pages, window) in enumerate(zip(request.tables, self.windows, strict=True)):
            oldest = self._oldest(window, request.computed)
            if oldest > request.dropped[table]:
                self.pool.release(pages[request.dropped[table] : oldest][::-1])
                pages[:oldest] = pages[oldest : oldest + 1] * oldest
                request.dropped[table] = oldest

    def _oldest(self, window: int | None, position: int) -> int:
        """The first page that a table must hold for a query at this position."""
        if window is None:
            return 0
        return max(0, (position - max(window - 1, self.page_size)) // self.page_size)

    def _extend(self, pages: "array[int]", count: int) -> None:
        pages.extend(self.pool.take() for _ in range(count - len(pages)))

    def _has(self, key: Key, tables: Sequence[int], index: int) -> bool:
        return all(_named(key(index), table) in self.pool for table in tables)


def _named(key: bytes, table: int) -> bytes:
    return key + bytes([table])
