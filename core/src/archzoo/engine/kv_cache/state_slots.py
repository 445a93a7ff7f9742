"""The slots that hold requests' recurrent states, and states saved for the prefix cache."""

from collections.abc import Callable

from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.request import NO_STATE, Request

Key = Callable[[Request, int], bytes]
"""The digest of a request's page, under which the state at its end is saved."""


class States:
    """A request owns one slot. A chunk that ends on a page's edge writes to a spare one instead.

    The next chunk reads that slot and writes to the request's own, so saving copies nothing.
    """

    def __init__(self, slots: int, page_size: int) -> None:
        self.pool = PagePool(slots)
        self._page_size = page_size
        self._read: list[int] = []
        self._saved: list[Request] = []
        self.saving: set[bytes] = set()
        """The keys of the prompts' states that this step saves."""

    def open(self, request: Request, key: bytes | None) -> bool:
        """Give a request its slot, and the state saved under `key`. False if none is free."""
        request.state_out = NO_STATE if key is None else self.pool.share(key)
        if self.pool.available:
            request.state = self.pool.take()
        return request.state != NO_STATE

    def advance(self, request: Request, key: Key) -> None:
        """Choose the slots of a chunk that ends at `request.computed`."""
        request.state_in, request.state_out = request.state_out, request.state
        if request.state_in not in (NO_STATE, request.state):
            self._read.append(request.state_in)
        if (
            not (request.computed % self._page_size or request.skips_prefix_cache)
            and self.pool.available
        ):
            request.state_out = self.pool.take()
            self._saved.append(request)
            if request.computed <= request.prompt_length:
                self.saving.add(self._latest(request, key))

    def settle(self, key: Key) -> None:
        """Between steps: within one, no sequence may read a slot that another writes."""
        for request in self._saved:
            if request.computed <= len(request.tokens):
                self.pool.publish(request.state_out, latest := self._latest(request, key))
                if request.computed > request.prompt_length:
                    # Or long answers would push every prompt's state out.
                    self.pool.demote(request.answer_state)
                    request.answer_state = latest
        self.pool.release(self._read)
        self._read, self._saved, self.saving = [], [], set()

    def release(self, request: Request) -> None:
        self.pool.release(sorted({request.state, request.state_out} - {NO_STATE}))

    def _latest(self, request: Request, key: Key) -> bytes:
        return key(request, request.computed // self._page_size - 1)
