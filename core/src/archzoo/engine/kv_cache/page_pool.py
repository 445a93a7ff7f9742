"""The pool of KV cache pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Reference-counted pages. A freed page stays cached under its key until evicted (LRU)."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._ref_counts = [0] * count
        self._free = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def take(self) -> int:
        """A page for the caller alone to write to."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        """Hold the page published under this key."""
        page = self._page_of[key]
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for reuse. It must never be written again."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def demote(self, key: bytes) -> None:
        """If nobody holds the page under this key, it is the first to be evicted."""
        if (page := self._page_of.get(key)) is not None and page in self._evictable:
            self._evictable.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)
