"""Continuous batching: which tokens of which requests make up the next step."""

import hashlib
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.kv_cache.page_tables import Tables
from archzoo.engine.kv_cache.state_slots import States
from archzoo.engine.request import Request
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.rotary import Rotary

_END, _QUEUE_ORDER = attrgetter("end"), attrgetter("queue_order")


class Chunk(NamedTuple):
    """Positions `start` to `end` of a request. The last chunk of a sequence yields a token."""

    request: Request
    start: int
    end: int
    last: bool


class Plan(NamedTuple):
    decodes: list[Chunk]
    prefills: list[Chunk]


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and waits.

    Steps run in order on the device, so pages can be shared or reused as soon as the step that
    writes or last reads them is planned.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        max_batch_tokens: int,
        rotaries: Sequence[Rotary],
        windows: Sequence[int | None] = (None,),
        states: int = 0,
    ) -> None:
        """`windows` has an entry for each page table, and `states` is the number of slots."""
        self.tables = Tables(pages, page_size, windows)
        self.states = States(states, page_size) if states else None
        self.page_size = page_size
        self.max_batch_tokens = max_batch_tokens
        self.lookahead = 0
        """Later tokens that a slot's contents depend on too, as a draft's may."""
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._queue_order = 0
        self._rotaries = list({rotary._key: rotary for rotary in rotaries}.values())
        self._recompute_past = {r._recompute_past for r in rotaries if r._recompute_past}

    @property
    def pool(self) -> PagePool:
        return self.tables.pool

    def enqueue(self, requests: Sequence[Request]) -> None:
        """Calls take turns, a request each, so that none waits for the whole of another."""
        for queue_order, request in enumerate(requests, self._queue_order + 1):
            request.queue_order = queue_order
        waiting, ahead = self.waiting, []
        if not requests or not waiting or waiting[-1].queue_order <= requests[0].queue_order:
            waiting.extend(requests)
            return
        for request in waiting:
            if request.queue_order > requests[-1].queue_order:
                break
            ahead.append(request)
        merged = sorted([*ahead, *requests], key=_QUEUE_ORDER)
        # Replaced whole, so that Ctrl-C cannot drop another call's request.
        self.waiting = deque(chain(merged, islice(waiting, len(ahead), None)))

    def plan(self, limit: int = MAX_SEQUENCES, overlap: bool = True) -> Plan:
        """At most `limit` decodes. Without `overlap`, a request waits until its token is read."""
        self.reap()
        plan, budget, index = Plan([], []), self.max_batch_tokens, 0
        waiting = len(self.waiting)
        while index < len(self.running) and budget:
            request = self.running[index]
            index += 1
            length = request.length
            if request.computed == length or (length == request.limit and request.generates):
                continue  # all that is left is to read its last step
            decodes = request.computed + 1 == length
            if decodes and (len(plan.decodes) >= limit or not (overlap or _is_read(request))):
                continue
            if self._recompute_past and self._must_recompute(request):
                index -= 1
                self.preempt(self.running.pop(index))
            elif (chunk := self._grow(request, budget)) is not None:
                (plan.decodes if decodes else plan.prefills).append(chunk)
                budget -= chunk.end - chunk.start
        # A request just set aside may have a token in flight; it can return from the next step on.
        if len(self.waiting) == waiting:
            self._admit(plan, budget)
        plan.decodes.sort(key=_END, reverse=True)  # the longest start first, so none ends alone
        return plan

    def reserve(self, request: Request, length: int) -> bool:
        """Give a running request the pages for `length` tokens, if they are free."""
        return self.tables.reserve(request, length)

    def reap(self) -> None:
        """Between steps: take back the pages of requests that are done."""
        if self.states is not None:
            self.states.settle(self._key)
        # In a fixed order, so that every rank's pool stays the same.
        if done := dict.fromkeys(request for request in self.running if request.done):
            self.running = [request for request in self.running if request not in done]
            for request in done:
                self._release(request)

    def restart(self, requests: Sequence[Request]) -> None:
        """Trust nothing in the cache: these requests start again from the tokens that they have."""
        self.tables = Tables(self.pool.count, self.page_size, self.tables.windows)
        if self.states is not None:
            self.states = States(self.states.pool.count, self.page_size)
        self.running, self.waiting = [], deque(sorted(requests, key=_QUEUE_ORDER))
        for request in requests:
            new = len(request.tokens) - request.prompt_length
            del request.logprobs[new:], request.top_logprobs[new:]
            request.forget()
            request.pending_row = None

    def _admit(self, plan: Plan, budget: int) -> None:
        deferred: list[Request] = []
        while self.waiting and budget and len(self.running) + len(deferred) < MAX_SEQUENCES:
            request = self.waiting[0]
            if not request.done:
                if not _is_read(request):
                    break
                if self._awaits_state(request):
                    deferred.append(self.waiting.popleft())
                    continue
                if not self._open(request):
                    self._release(request)
                    break
                self.running.append(request)
                self._queue_order = max(self._queue_order, request.queue_order)
                # Never a decode: its prefix may be written by a prefill in this same step.
                chunk = self._advance(request, budget)
                assert chunk is not None
                plan.prefills.append(chunk)
                budget -= chunk.end - chunk.start
            self.waiting.popleft()
        self.waiting.extendleft(reversed(deferred))

    def _awaits_state(self, request: Request) -> bool:
        """Whether this step saves a state that the request can go on from in the next."""
        if (states := self.states) is None or not states.saving:
            return False
        keys = (self._key(request, index) for index in reversed(range(self._reusable(request))))
        best = next((key for key in keys if key in states.pool or key in states.saving), None)
        return best is not None and best not in states.pool

    def _reusable(self, request: Request) -> int:
        """The pages that may come from the cache. The last token is computed, for its logits."""
        first = request.length - 1 if request.consumer is None else request.consumer.first
        return 0 if request.skips_prefix_cache else first // self.page_size

    def _open(self, request: Request) -> bool:
        """Hold the longest prefix that the cache has; False if there is no room for the rest."""
        if self._must_recompute(request):
            request.rotary_length, request.page_keys = request.length, []
        tables, states, key = self.tables, self.states, partial(self._key, request)
        most = self._reusable(request)
        count = seen = tables.whole_prefix(key, most)
        while count and not (
            (states is None or key(count - 1) in states.pool) and tables.has_windows(key, count)
        ):
            count -= 1
        tables.open(request, key, count)
        if states is not None:
            # Where it parts from an earlier request, and where a repeat of it would go on.
            request.saves = seen * self.page_size, most * self.page_size
            if not states.open(request, key(count - 1) if count else None):
                return False
        # Spare pages let the running requests go on a while before anyone is set aside.
        spare = len(self.running) // 2 * len(tables.windows)
        return tables.footprint(request.length) + spare <= self.pool.available + tables.held(
            request
        )

    def _grow(self, request: Request, budget: int) -> Chunk | None:
        """The request's next chunk, at the cost of newer ones; None if it was set aside itself."""
        while (chunk := self._advance(request, budget)) is None:
            self.preempt(newest := self.running.pop())
            if newest is request:
                break
        return chunk

    def _advance(self, request: Request, budget: int) -> Chunk | None:
        """None if there are too few pages for even one token."""
        start, length = request.computed, request.length
        end = min(length, start + budget)
        for edge in request.saves:
            end = edge if start < edge < end else end
        request.computed = end = self.tables.grow(request, end)
        if end == start:
            return None
        full = min(end, len(request.tokens) - self.lookahead) // self.page_size
        if request.published < full and not request.skips_prefix_cache:
            self.tables.publish(request, partial(self._key, request), full)
        if self.states is not None:
            self.states.advance(request, self._key)
        return Chunk(request, start, end, end == length)

    def _key(self, request: Request, index: int) -> bytes:
        """A digest of all that a page's contents depend on: the tokens so far, and rotary."""
        keys, size = request.page_keys, self.page_size
        while len(keys) <= index:
            end = (len(keys) + 1) * size
            lengths = request.rotary_length, max(request.rotary_length, end)
            regimes = [rotary.regime(length) for rotary in self._rotaries for length in lengths]
            before = keys[-1] if keys else b""
            tokens = request.tokens[end - size : end + self.lookahead]
            content = before + tokens.tobytes() + repr(regimes).encode()
            keys.append(hashlib.blake2b(content, digest_size=16).digest())
        return keys[index]

    def _must_recompute(self, request: Request) -> bool:
        return any(request.rotary_length <= at < request.length for at in self._recompute_past)

    def preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        if self.states is not None:
            self.states.release(request)
        self.tables.release(request)


def _is_read(request: Request) -> bool:
    return request.pending_row is None
