"""The real engine and scheduler over a make-believe device, whose cache holds token histories."""

from array import array
from collections import Counter
from contextlib import ExitStack
from itertools import product
from zlib import crc32

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from archzoo import Sampling
from archzoo.engine.engine import Engine
from archzoo.engine.kv_cache.page_tables import Tables
from archzoo.engine.request import Request
from archzoo.engine.runner.runner import Launched
from archzoo.engine.scheduler import Scheduler
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import PagedAttention, RopeSpec, Rotary
from archzoo_llama.llama import LLAMA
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


class Device:
    """Writes into each slot the history that it stands for, and checks all that a step reads."""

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
        requests = [chunk.request for chunk in plan.decodes + plan.prefills]
        # As on a GPU, decoding rows may run before this step's prefills have been written.
        for request, start, end, _ in plan.decodes + plan.prefills:
            tokens = list(request.tokens)
            if request.pending_row is not None:
                tokens.append(self.sampled[request.pending_row])
            history = history_of(tokens, request.prompt_length, self.rotary)
            made_by = self.weights, request if request.skips_prefix_cache else None
            for (table, window), at in product(enumerate(self.windows), range(end)):
                slot = request.tables[table][at // self.page_size], at % self.page_size
                if window is not None and at <= start - window:
                    assert slot in self.slots  # a kernel may read it, and then mask it
                    continue
                if at >= start:
                    assert slot not in written
                    written.add(slot)
                    long = (
                        self.rotary is not None and max(request.rotary_length, at + 1) > THRESHOLD
                    )
                    self.slots[slot] = made_by, table, (*history[:at], (tokens[at], long))
                assert self.slots[slot] == (made_by, table, history[: at + 1])
            if self.states is not None:
                others = {other.state_out for other in requests if other is not request}
                assert request.state_out >= 0 and not others & {request.state_in, request.state_out}
                before = self.states[request.state_in] if request.state_in >= 0 else (made_by, ())
                assert before == (made_by, history[:start])
                self.states[request.state_out] = made_by, history[:end]
            sampled.append(next_token(history[:end]))
        self.sampled = sampled
        return Launched(plan.decodes + plan.prefills, torch.tensor(sampled), None, None)


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.integers(1, 4),
        capacity=st.integers(12, 30),
        budget=st.integers(1, 12),
        overlap=st.booleans(),
        rotary=st.sampled_from([None, "kept", "recomputed"]),
        windows=st.sampled_from([[None], [None], [1], [3], [None, 2], [None, 5, 5]]),
        states=st.sampled_from([0, 0, 2, 3, 9]),
    )
    def start(self, page_size, capacity, budget, overlap, rotary, windows, states):
        factors = {"short_factor": [1], "long_factor": [2], "factor": 2}
        spec = RopeSpec(kind="longrope", original_length=THRESHOLD, **factors)
        attention = PagedAttention(1, 2, rotary=Rotary(spec, recompute=rotary == "recomputed"))
        module = LLAMA._build(LLAMA.config._parse(LLAMA.examples[0])).to_empty(device="cpu")
        module._device, module._dtype = torch.device("cpu"), torch.float32
        self.engine = Engine(
            module, TorchBackend(), max_length=16, cache_tokens=1, max_batch_tokens=1
        )
        rotaries = [attention.rotary] if rotary else []
        pages = Tables(0, page_size, windows).footprint(capacity)
        self.engine.scheduler = Scheduler(pages, page_size, budget, rotaries, windows, states)
        self.engine.runner = Device(page_size, rotary, windows, states)
        self.engine.overlap, self.rotary, self.calls = overlap, rotary, {}

    @rule(
        prompts=st.lists(
            st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=3
        ),
        new=st.integers(1, 6),
        ends=st.sampled_from([set(), {END}]),
        hooks=st.sampled_from([None, None, {0: []}]),
    )
    def add(self, prompts, new, ends, hooks):
        for prompt in prompts:
            request = Request(
                array("i", prompt),
                Sampling(),
                limit=len(prompt) + new,
                end_tokens=ends,
                hooks=hooks,
            )
            self.calls[request] = call = ExitStack()
            call.enter_context(self.engine.running([request]))

    @precondition(lambda self: self.calls)
    @rule(index=st.integers(0, 10))
    def cancel(self, index):
        self.calls.pop(list(self.calls)[index % len(self.calls)]).close()

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        for _ in range(steps):
            try:
                self.engine.step()
            except KeyboardInterrupt:
                continue
            self.pages_are_held_or_free()
            for request in [request for request in self.calls if request.done]:
                assert request.tokens.tolist() == self.alone(request)
                self.calls.pop(request).close()

    @rule()
    def interrupt(self):
        self.engine.runner.interrupt = True

    @rule()
    def update_weights(self):
        with self.engine.paused():
            self.engine.runner.weights += 1

    @invariant()
    def pages_are_held_or_free(self):
        scheduler = self.engine.scheduler
        held = Counter(
            page
            for request in scheduler.running
            for pages, dropped in zip(request.tables, request.dropped, strict=True)
            for page in pages[dropped:]
        )
        pool = scheduler.pool
        assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.count))
        assert all(pool._holders[page] == holders for page, holders in held.items())
        assert not any(request.tables for request in scheduler.waiting)
        for request in scheduler.running:
            first = request.computed // scheduler.page_size
            unwritten = [page for pages in request.tables for page in pages[first:]]
            assert all(held[page] == 1 and page not in pool._key_of for page in unwritten)

    def alone(self, request):
        tokens = request.tokens[: request.prompt_length].tolist()
        while len(tokens) < request.limit and tokens[-1] not in request.end_tokens:
            tokens.append(next_token(history_of(tokens, request.prompt_length, self.rotary)))
        return tokens

    def teardown(self):
        if hasattr(self, "calls"):
            for _ in range(40 * len(self.calls)):
                if self.calls:
                    self.step(1)
            assert not self.calls, "a request never finished"
            assert_all_free(self.engine.scheduler)


TestPagesNeverLeakOrAlias = Machine.TestCase
TestPagesNeverLeakOrAlias.settings = settings(stateful_step_count=30, max_examples=150)
