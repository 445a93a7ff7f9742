"""The real engine and scheduler over a fake runner, whose cache holds token histories."""

from array import array
from collections import Counter
from itertools import product
from types import SimpleNamespace
from zlib import crc32

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.engine import Engine
from archzoo.engine.kv_cache.page_hashes import PageHasher
from archzoo.engine.kv_cache.page_tables import PageTables
from archzoo.engine.loop import Overlapped
from archzoo.engine.options import EngineOptions
from archzoo.engine.request import Request
from archzoo.engine.runner.runner import Launched
from archzoo.engine.scheduler import Scheduler
from archzoo.engine.sequence import Client
from archzoo.layers import PagedAttention, RopeSpec, Rotary
from engine_watch import assert_all_free

THRESHOLD, END = 5, 2


def next_token(history):
    return (0, 1, 0, 1, 0, 1, END)[crc32(repr(history).encode()) % 7]


def history_of(tokens, prompt_length, rotary):
    """What each position's keys depend on: its token, and whether it has the long factors."""
    length = len(tokens) if rotary == "recomputed" else prompt_length
    return tuple(
        (token, rotary is not None and max(length, at + 1) > THRESHOLD)
        for at, token in enumerate(tokens)
    )


class FakeRunner:
    """Writes into each slot the history that it stands for, and checks all that a step reads."""

    device, coordinator = torch.device("cpu"), Coordinator()
    kv_cache = SimpleNamespace(allocated=True)
    backend = SimpleNamespace(deterministic=False)

    def __init__(self, page_size, rotary, windows, stateful):
        self.page_size, self.rotary, self.windows = page_size, rotary, windows
        self.states = {} if stateful else None
        self.slots, self.sampled, self.interrupt = {}, [], False
        self.weights = 0

    def launch(self, plan):
        if self.interrupt:
            self.interrupt = False
            raise KeyboardInterrupt
        sampled, written = [], set()
        sequences = [chunk.seq for chunk in plan.chunks]
        # As on a GPU, decoding rows may run before this step's prefills have been written.
        for seq, start, end, _ in plan.chunks:
            tokens = [*seq.tokens, *(self.sampled[row] for row in seq.unread)]
            history = history_of(tokens, seq.prompt_length, self.rotary)
            made_by = self.weights, seq if seq.skips_prefix_cache else None
            for (table, window), at in product(enumerate(self.windows), range(end)):
                slot = seq.tables[table][at // self.page_size], at % self.page_size
                if window is not None and at <= start - window:
                    assert slot in self.slots  # a kernel may read it, and then mask it
                    continue
                if at >= start:
                    assert slot not in written
                    written.add(slot)
                    long = self.rotary is not None and max(seq.rope_length, at + 1) > THRESHOLD
                    self.slots[slot] = made_by, table, (*history[:at], (tokens[at], long))
                assert self.slots[slot] == (made_by, table, history[: at + 1])
            if self.states is not None:
                others = {other.state_out for other in sequences if other is not seq}
                assert seq.state_out >= 0 and not others & {seq.state_in, seq.state_out}
                before = self.states[seq.state_in] if seq.state_in >= 0 else (made_by, ())
                assert before == (made_by, history[:start])
                self.states[seq.state_out] = made_by, history[:end]
            sampled.append(next_token(history[:end]))
        self.sampled = sampled
        return Launched(plan.chunks, torch.tensor(sampled), None, None)


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.integers(1, 4),
        capacity=st.integers(12, 30),
        budget=st.integers(1, 12),
        rows=st.sampled_from([1, 2, 256, 256]),
        overlap=st.booleans(),
        rotary=st.sampled_from([None, "kept", "recomputed"]),
        windows=st.sampled_from([[None], [None], [1], [3], [None, 2], [None, 5, 5]]),
        states=st.sampled_from([0, 0, 2, 3, 9]),
    )
    def start(self, page_size, capacity, budget, rows, overlap, rotary, windows, states):
        factors = {"short_factor": [1], "long_factor": [2], "factor": 2}
        spec = RopeSpec(kind="longrope", original_length=THRESHOLD, **factors)
        attention = PagedAttention(1, 2, rotary=Rotary(spec, recompute=rotary == "recomputed"))
        pages = PageTables(0, page_size, windows).footprint(capacity)
        scheduler = Scheduler(
            PageTables(pages, page_size, windows),
            PageHasher(page_size, [attention.rotary] if rotary else []),
            max_batch_tokens=budget,
            max_sequences=rows,
            state_slots=states,
        )
        runner = FakeRunner(page_size, rotary, windows, states)
        loop = Overlapped(scheduler, runner)
        self.engine = Engine(EngineOptions(device=runner.device), runner, runner.coordinator, loop)
        loop.overlap, self.rotary, self.live = overlap, rotary, []

    @rule(
        prompts=st.lists(
            st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=3
        ),
        new=st.integers(1, 6),
        ends=st.sampled_from([set(), {END}]),
        hooks=st.sampled_from([{}, {}, {0: []}]),
    )
    def add(self, prompts, new, ends, hooks):
        fields, client = {"max_new_tokens": new, "end_tokens": ends, "hooks": hooks}, Client()
        requests = [Request(id=i, prompt=array("i", p), **fields) for i, p in enumerate(prompts)]
        self.engine.add(requests, client)
        self.live += client.sequences.values()

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 10))
    def cancel(self, index):
        self.drop(self.live[index % len(self.live)])

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        for _ in range(steps):
            try:
                self.engine.step(Client())
            except KeyboardInterrupt:
                continue
            self.pages_are_held_or_free()
            for seq in [seq for seq in self.live if seq.done]:
                assert seq.tokens.tolist() == self.alone(seq)
                self.drop(seq)

    @rule()
    def interrupt(self):
        self.engine.runner.interrupt = True

    @rule()
    def update_weights(self):
        def change():
            self.engine.runner.weights += 1

        self.engine.modify(change)

    def drop(self, seq):
        self.live.remove(seq)
        self.engine.abort(seq.request.id, seq.client)
        if not seq.client.sequences:
            self.engine.disconnect(seq.client)

    @invariant()
    def pages_are_held_or_free(self):
        scheduler = self.engine.scheduler
        held = Counter(
            page
            for seq in scheduler.running
            for pages, dropped in zip(seq.tables, seq.dropped, strict=True)
            for page in pages[dropped:]
        )
        pool = scheduler.pool
        assert sorted([*held, *pool._free, *pool._evictable]) == list(range(pool.count))
        assert all(pool._ref_counts[page] == holders for page, holders in held.items())
        assert not any(seq.tables for seq in scheduler.waiting)
        assert len({seq.sampler_slot for seq in scheduler.running}) == len(scheduler.running)
        for seq in scheduler.running:
            first = seq.computed // scheduler.page_size
            unwritten = [page for pages in seq.tables for page in pages[first:]]
            assert all(held[page] == 1 and page not in pool._key_of for page in unwritten)

    def alone(self, seq):
        tokens = seq.tokens[: seq.prompt_length].tolist()
        while len(tokens) < seq.limit and tokens[-1] not in seq.request.end_tokens:
            tokens.append(next_token(history_of(tokens, seq.prompt_length, self.rotary)))
        return tokens

    def teardown(self):
        if hasattr(self, "live"):
            for _ in range(40 * len(self.live)):
                if self.live:
                    self.step(1)
            assert not self.live, "a request never finished"
            assert_all_free(self.engine.scheduler)


TestPagesNeverLeakOrAlias = Machine.TestCase
TestPagesNeverLeakOrAlias.settings = settings(stateful_step_count=30, max_examples=150)
