"""Continuous batching: which tokens of which sequences make up the next step."""

import logging
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.kv_cache.page_pool import PagePool
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.engine.kv_cache.routed_experts import RoutedExperts
from archzoo.engine.kv_cache.state_slots import StateSlots
from archzoo.engine.sequence import NO_SLOT, SequenceState
from archzoo.engine.stats import Stats
from archzoo.engine.waiting import WaitingQueue
from archzoo.kernels.batch import MAX_SEQUENCES

_log = logging.getLogger(__name__)
_END = attrgetter("end")
_TIME_SLICE = 16
"""The fewest tokens that a sequence generates before it has to swap places with a waiting one."""
_PREFILL_PER_DECODE = 32
"""About how many tokens are prefilled in the time of a decode step."""


class Chunk(NamedTuple):
    """Positions `start` to `end` of a sequence. Its last chunk yields a token."""

    seq: SequenceState
    start: int
    end: int
    last: bool

    def moved(self, by: int) -> "Chunk":
        return Chunk(self.seq, self.start + by, self.end + by, self.last)


class Plan(NamedTuple):
    """One step's batch."""

    decodes: list[Chunk]
    prefills: list[Chunk]

    @property
    def chunks(self) -> list[Chunk]:
        return self.decodes + self.prefills


class Scheduler:
    """Running sequences go first, and then waiting ones are admitted while they fit.

    When pages run out, the newest sequence is preempted, and later recomputes what the prefix cache
    has lost. Steps run in order on the device, so a page can be shared or reused as soon as the
    step that writes or last reads it is planned.
    """

    def __init__(
        self,
        tables: PageTables,
        hasher: PageHasher,
        *,
        max_batch_tokens: int,
        max_sequences: int = MAX_SEQUENCES,
        state_slots: int = 0,
    ) -> None:
        self.tables, self.hasher, self.page_size = tables, hasher, tables.page_size
        self.states = StateSlots(state_slots, hasher) if state_slots else None
        self.max_batch_tokens, self.max_sequences = max_batch_tokens, max_sequences
        self.stats = Stats()
        self.restart([])

    @property
    def pool(self) -> PagePool:
        return self.tables.pool

    def restart(self, sequences: Sequence[SequenceState]) -> None:
        """Trust nothing in the cache: these sequences wait again, with the tokens they have."""
        self.tables.reset()
        if self.states is not None:
            self.states.reset()
        self._routing_of: dict[int, RoutedExperts] = {}
        """By page of the first table, that of the last sequence that wrote it and kept any."""
        self.waiting = WaitingQueue(self.stats)
        self.running: list[SequenceState] = []
        self._sampler_slots = list(reversed(range(self.max_sequences)))
        for seq in sequences:
            seq.rewind()
            seq.client.running = 0
            self.waiting.extend(seq.client, [seq])

    def plan(
        self, budget: int | None = None, max_decodes: int = MAX_SEQUENCES, overlap: bool = True
    ) -> Plan:
        """At most `budget` tokens. Without `overlap`, a sequence waits until its token is read."""
        self.reap()
        self._preempt_for_fairness()
        plan, index, preemptions = Plan([], []), 0, self.stats.preemptions
        budget = min(budget or self.max_batch_tokens, self.max_batch_tokens)
        only_pages = self.states is None and not any(self.tables.windows)
        while index < len(self.running) and budget:
            seq = self.running[index]
            index += 1
            length = seq.length
            if seq.computed == length or (length == seq.limit and seq.generates):
                continue  # all that is left is to read its last step
            decodes = seq.computed + 1 == length
            if decodes and (len(plan.decodes) >= max_decodes or (seq.unread and not overlap)):
                continue
            if self.hasher.recompute_past and self.hasher.must_recompute(seq):
                index -= 1
                self._preempt(self.running.pop(index))
            elif decodes and only_pages and self._within_a_page(seq, length):
                seq.computed, budget = length, budget - 1
                plan.decodes.append(Chunk(seq, length - 1, length, True))
            elif chunk := self._grow(seq, 1 if decodes else self._prefill_budget(seq, budget)):
                (plan.decodes if decodes else plan.prefills).append(chunk)
                budget -= chunk.end - chunk.start
        if self.stats.preemptions == preemptions:
            self._admit(plan, budget)
        plan.decodes.sort(key=_END, reverse=True)  # the longest start first, so none ends alone
        self.stats.steps += any(plan)
        return plan

    def reap(self) -> None:
        """Between steps: free what the sequences that are done hold."""
        if self.states is not None:
            self.states.end_step()
        self.waiting.peek()  # drops what was aborted
        # In a fixed order, so that every rank's pool stays the same.
        if done := dict.fromkeys(seq for seq in self.running if seq.done):
            self.running = [seq for seq in self.running if seq not in done]
            for seq in done:
                self._release(seq)

    def _within_a_page(self, seq: SequenceState, length: int) -> bool:
        """Whether growing to `length` takes no page and completes none, as in most decodes."""
        return seq.published == length // self.page_size < len(seq.tables[0])

    def _prefill_budget(self, seq: SequenceState, budget: int) -> int:
        """A long prompt leaves half of the step to other clients, if there are any."""
        alone = seq.client.running == len(self.running)
        alone = alone and all(client is seq.client for client in self.waiting.clients)
        return budget if alone else max(budget // 2, 1)

    def _preempt_for_fairness(self) -> None:
        """Make room for the next waiting sequence at the cost of clients that hold more."""
        seq = self.waiting.peek()
        if seq is None or seq.unread or seq.client.running == len(self.running):
            return
        while (victim := self._victim_for(seq)) and not self._has_room(seq):
            self.running.remove(victim)
            self._preempt(victim)

    def _victim_for(self, seq: SequenceState) -> SequenceState | None:
        """The newest sequence of the client that runs the most, if that is fair to preempt.

        Where the two clients would only swap places, the victim must have run for longer than it
        takes to recompute the waiting sequence, and than that has run in all. Time slices thus
        grow, and recomputing stays a small part of the work.
        """
        unfinished = [s for s in reversed(self.running) if s.generates or s.computed < s.length]
        victim = max(unfinished, key=lambda other: other.client.running, default=None)
        if victim is None or (lead := victim.client.running - seq.client.running) < 1:
            return None
        time_slice = _TIME_SLICE + seq.generated + seq.prompt_length // _PREFILL_PER_DECODE
        is_due = len(victim.tokens) - victim.admitted_length >= time_slice
        return victim if lead > 1 or is_due else None

    def _has_room(self, seq: SequenceState) -> bool:
        if len(self.running) >= min(self.max_sequences, self.max_batch_tokens):
            return False
        fits = self._open(seq)  # a prefix that running sequences hold takes no more pages
        self._release(seq)
        return fits

    def _admit(self, plan: Plan, budget: int) -> None:
        deferred: list[SequenceState] = []
        while budget and len(self.running) + len(deferred) < self.max_sequences:
            if (seq := self.waiting.peek()) is None or seq.unread:
                break
            if self.states is not None and self.states.is_saving_for(seq, self._reusable(seq)):
                deferred.append(seq)
            elif self._open(seq):
                self._start(seq)
                # Never a decode: its prefix may be written by a prefill in this same step.
                chunk = self._advance(seq, budget)
                assert chunk is not None
                plan.prefills.append(chunk)
                budget -= chunk.end - chunk.start
            else:
                self._release(seq)
                break
            self.waiting.pop(seq.client)
        for seq in reversed(deferred):
            self.waiting.push_front(seq)

    def _reusable(self, seq: SequenceState) -> int:
        """The pages that may come from the cache. The last token is computed, for its logits."""
        consumer = seq.request.consumer
        first = seq.length - 1 if consumer is None else consumer.first
        return 0 if seq.skips_prefix_cache else first // self.page_size

    def _open(self, seq: SequenceState) -> bool:
        """Hold the longest prefix that the cache has; False if there is no room for the rest."""
        if self.hasher.must_recompute(seq):
            seq.rope_length, seq.page_hashes = seq.length, []
        tables, states, page_hash = self.tables, self.states, partial(self.hasher.of, seq)
        most = self._reusable(seq)
        count = seen = tables.cached_prefix(page_hash, most)
        while count and not (
            (states is None or self.hasher.of_state(seq, count - 1) in states.pool)
            and tables.has_windows(page_hash, count)
        ):
            count -= 1
        tables.open(seq, page_hash, count)
        if states is not None:
            # Where it diverges from an earlier request, and where a repeat of it would go on.
            seq.saves = seen * self.page_size, most * self.page_size
            if not states.open(seq, self.hasher.of_state(seq, count - 1) if count else None):
                return False
        # Spare pages let the running sequences go on a while before any is preempted.
        spare = len(self.running) // 2 * len(tables.windows)
        return tables.footprint(seq.length) - tables.held(seq) + spare <= self.pool.available

    def _start(self, seq: SequenceState) -> None:
        if not seq.admitted_length:
            self.stats.prompt_tokens += seq.prompt_length
            self.stats.cached_prompt_tokens += seq.computed
        if (shape := seq.request.routing_shape) is not None:
            count = seq.published
            shared = self._routing_of[seq.tables[0][count - 1]].pages[:count] if count else ()
            seq.routing = RoutedExperts((self.page_size, *shape), shared)
        self.running.append(seq)
        seq.admitted_length, seq.sampler_slot = seq.length, self._sampler_slots.pop()
        seq.client.running += 1

    def _grow(self, seq: SequenceState, budget: int) -> Chunk | None:
        """The sequence's next chunk, at the cost of newer ones; None if it was preempted itself."""
        while (chunk := self._advance(seq, budget)) is None:
            self._preempt(newest := self.running.pop())
            if newest is seq:
                break
        return chunk

    def _advance(self, seq: SequenceState, budget: int) -> Chunk | None:
        """None if there are too few pages for even one token."""
        start, length = seq.computed, seq.length
        end = min(length, start + budget)
        for edge in seq.saves:
            end = edge if start < edge < end else end
        seq.computed = end = self.tables.grow(seq, end)
        if end == start:
            return None
        settled = len(seq.tokens) - self.hasher.lookahead - len(seq.backlog)
        full = min(end, settled) // self.page_size
        if seq.published < full and not seq.skips_prefix_cache:
            if seq.routing is not None:
                seq.routing.grow(end)
                written = seq.tables[0][max(seq.published, seq.dropped[0]) : full]
                self._routing_of.update(dict.fromkeys(written, seq.routing))
            self.tables.publish(seq, partial(self.hasher.of, seq), full)
        if self.states is not None:
            self.states.advance(seq)
        return Chunk(seq, start, end, end == length)

    def _preempt(self, seq: SequenceState) -> None:
        _log.debug("preempted request %d at %d tokens", seq.request.id, seq.length)
        self.stats.preemptions += 1
        self._release(seq)
        self.waiting.push_front(seq)

    def _release(self, seq: SequenceState) -> None:
        if seq.sampler_slot != NO_SLOT:
            self._sampler_slots.append(seq.sampler_slot)
            seq.client.running -= 1
            self.waiting.reorder(seq.client)
        if self.states is not None:
            self.states.release(seq)
        self.tables.release(seq)
        seq.clear_cache_state()
