"""Who holds each page of the cache, and which pages can be reused for a prefix."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Reference-counted pages. A released page keeps its key until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed but unheld, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """A page for the caller alone to write to."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def share(self, key: bytes) -> int:
        """Hold the page published under this key."""
        page = self._page_of[key]
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for reuse. It must never be written again."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def demote(self, key: bytes) -> None:
        """If nobody holds the page under this key, it is the first to be taken."""
        if (page := self._page_of.get(key)) is not None and page in self._idle:
            self._idle.move_to_end(page, last=False)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
