"""The slots that hold requests' recurrent states, and states saved for the prefix cache."""

from collections.abc import Callable

from archzoo.engine.pages import PagePool
from archzoo.engine.request import NO_STATE, Request


class States:
    """A request owns one slot. A chunk that ends on a page's edge writes to a spare one instead.

    The next chunk reads that slot and writes to the request's own, so saving copies nothing.
    """

    def __init__(self, slots: int, page_size: int) -> None:
        self.pool = PagePool(slots)
        self._page_size = page_size
        self._read: list[int] = []
        self._saved: list[Request] = []

    def open(self, request: Request, key: bytes | None) -> bool:
        """Give a request its slot, and the state saved under `key`. False if none is free."""
        request.state_out = NO_STATE if key is None else self.pool.share(key)
        if self.pool.available:
            request.state = self.pool.take()
        return request.state != NO_STATE

    def advance(self, request: Request) -> None:
        """Choose the slots of a chunk that ends at `request.computed`."""
        request.state_in, request.state_out = request.state_out, request.state
        if request.state_in not in (NO_STATE, request.state):
            self._read.append(request.state_in)
        if not (request.computed % self._page_size or request.private) and self.pool.available:
            request.state_out = self.pool.take()
            self._saved.append(request)

    def settle(self, key: Callable[[Request, int], bytes]) -> None:
        """Between steps: within one, no sequence may read a slot that another writes."""
        for request in self._saved:
            if request.computed <= len(request.tokens):
                page = request.computed // self._page_size - 1
                self.pool.publish(request.state_out, key(request, page))
        self.pool.release(self._read)
        self._read, self._saved = [], []

    def release(self, request: Request) -> None:
        self.pool.release(sorted({request.state, request.state_out} - {NO_STATE}))
