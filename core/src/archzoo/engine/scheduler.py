"""Continuous batching: which tokens of which requests make up the next step."""

import hashlib
from collections import deque
from collections.abc import Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from archzoo.engine.pages import PagePool
from archzoo.engine.request import Request
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.rotary import Rotary

_END, _TURN = attrgetter("end"), attrgetter("turn")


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
        self, pages: int, page_size: int, max_batch_tokens: int, rotaries: Sequence[Rotary]
    ) -> None:
        self.pool = PagePool(pages)
        self.page_size = page_size
        self.max_batch_tokens = max_batch_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._turn = 0
        self._rotaries = list({rotary._key: rotary for rotary in rotaries}.values())
        self._recompute_past = {r._recompute_past for r in rotaries if r._recompute_past}

    def enqueue(self, requests: Sequence[Request]) -> None:
        """Calls take turns, a request each, so that none waits for the whole of another."""
        for turn, request in enumerate(requests, self._turn + 1):
            request.turn = turn
        waiting, ahead = self.waiting, []
        if not requests or not waiting or waiting[-1].turn <= requests[0].turn:
            waiting.extend(requests)
            return
        for request in waiting:
            if request.turn > requests[-1].turn:
                break
            ahead.append(request)
        merged = sorted([*ahead, *requests], key=_TURN)
        # Replaced whole, so that Ctrl-C cannot drop another call's request.
        self.waiting = deque(chain(merged, islice(waiting, len(ahead), None)))

    def plan(self) -> Plan:
        self.reap()
        plan, budget, index = Plan([], []), self.max_batch_tokens, 0
        waiting = len(self.waiting)
        while index < len(self.running) and budget:
            request = self.running[index]
            index += 1
            length = request.length
            if request.computed == length or (length == request.limit and request.generates):
                continue  # all that is left is to read its last step
            if self._recompute_past and self._must_recompute(request):
                index -= 1
                self._set_aside(self.running.pop(index))
            elif self._grow(request, length):
                chunk = self._advance(request, budget)
                decodes = chunk.last and chunk.end - chunk.start == 1
                (plan.decodes if decodes else plan.prefills).append(chunk)
                budget -= chunk.end - chunk.start
        # A request just set aside may have a token in flight; it can return from the next step on.
        if len(self.waiting) == waiting:
            self._admit(plan, budget)
        plan.decodes.sort(key=_END, reverse=True)  # the longest start first, so none ends alone
        return plan

    def reap(self) -> None:
        """Take back the pages of requests that are done."""
        if done := {request for request in self.running if request.done}:
            self.running = [request for request in self.running if request not in done]
            for request in done:
                self._release(request)

    def restart(self, requests: Sequence[Request]) -> None:
        """Trust nothing in the cache: these requests start again from the tokens that they have."""
        self.pool = PagePool(self.pool.count)
        self.running, self.waiting = [], deque(sorted(requests, key=_TURN))
        for request in requests:
            new = len(request.tokens) - request.prompt_length
            del request.pages[:], request.logprobs[new:], request.top_logprobs[new:]
            request.computed, request.published, request.pending_row = 0, 0, None

    def _admit(self, plan: Plan, budget: int) -> None:
        while self.waiting and budget and len(self.running) < MAX_SEQUENCES:
            request = self.waiting[0]
            if not request.done:
                if self._must_recompute(request):
                    request.rotary_length, request.page_keys = request.length, []
                self._share_prefix(request)
                needed = self._pages_for(request.length) - len(request.pages)
                # Spare pages let the running requests go on a while before anyone is set aside.
                if needed + len(self.running) // 2 > self.pool.available:
                    self._release(request)
                    return
                request.pages.extend(self.pool.take() for _ in range(needed))
                self.running.append(request)
                self._turn = max(self._turn, request.turn)
                # Never a decode: its prefix may be written by a prefill in this same step.
                plan.prefills.append(chunk := self._advance(request, budget))
                budget -= chunk.end - chunk.start
            self.waiting.popleft()

    def _share_prefix(self, request: Request) -> None:
        if request.private:
            return
        # The last token is always computed, for its logits.
        first = request.length - 1 if request.reader is None else request.reader.first
        for index in range(first // self.page_size):
            page = self.pool.share(self._key(request, index))
            if page is None:
                break
            request.pages.append(page)
        request.published = len(request.pages)
        request.computed = request.published * self.page_size

    def _grow(self, request: Request, length: int) -> bool:
        """Make room for `length` tokens; False if the request had to be set aside itself."""
        while len(request.pages) * self.page_size < length:
            if self.pool.available:
                request.pages.append(self.pool.take())
                continue
            self._set_aside(newest := self.running.pop())
            if newest is request:
                return False
        return True

    def _advance(self, request: Request, budget: int) -> Chunk:
        start, length = request.computed, request.length
        request.computed = end = min(length, start + budget)
        full = min(end, len(request.tokens)) // self.page_size
        while request.published < full and not request.private:
            self.pool.publish(
                request.pages[request.published], self._key(request, request.published)
            )
            request.published += 1
        return Chunk(request, start, end, end == length)

    def _key(self, request: Request, index: int) -> bytes:
        """A digest of all that a page's contents depend on: the tokens so far, and rotary."""
        keys, size = request.page_keys, self.page_size
        while len(keys) <= index:
            end = (len(keys) + 1) * size
            lengths = request.rotary_length, max(request.rotary_length, end)
            regimes = [rotary.regime(length) for rotary in self._rotaries for length in lengths]
            before = keys[-1] if keys else b""
            content = before + request.tokens[end - size : end].tobytes() + repr(regimes).encode()
            keys.append(hashlib.blake2b(content, digest_size=16).digest())
        return keys[index]

    def _must_recompute(self, request: Request) -> bool:
        return any(request.rotary_length <= at < request.length for at in self._recompute_past)

    def _set_aside(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self.pool.release(request.pages)
        del request.pages[:]
        request.computed = request.published = 0

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
