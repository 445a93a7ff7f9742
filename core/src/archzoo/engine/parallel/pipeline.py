"""The engine's loop under pipeline parallelism."""

from collections import deque
from itertools import chain, islice

from archzoo.engine.loop import Loop
from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.runner.sampler import has_processors
from archzoo.engine.scheduler import Plan, Scheduler
from archzoo.kernels.specs import cdiv

_FEWEST_ROWS = {"cpu": 32, "cuda": 256}
"""Prompts are not cut finer than this: such a step takes about as long as a smaller one."""


class Pipelined(Loop):
    """Keeps as many steps in flight as there are stages.

    They hold different sequences, or successive chunks of a prompt.
    """

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        super().__init__(scheduler, runner)
        self._stages = runner.coordinator.pipeline.size
        self.in_flight: deque[Launched] = deque()

    def advance(self) -> None:
        """Launch a step if there is one, and read the oldest when no other could follow."""
        plan = self._plan()
        # User code runs on all stages at once, so such a step runs alone.
        alone = has_processors(plan.chunks) or any(c.seq.skips_prefix_cache for c in plan.chunks)
        if alone:
            self.drain()
        if any(plan := self._run_partial(plan)):
            self.in_flight.append(launched := self.runner.launch(plan))
            self._mark_unread(launched)
        if self.in_flight and (alone or len(self.in_flight) == self._stages or not any(plan)):
            self._collect(self.in_flight.popleft())

    def drain(self) -> None:
        while self.in_flight:
            self._collect(self.in_flight.popleft())

    def _plan(self) -> Plan:
        """Each step takes its share of the decoding sequences, and of the prompts still to run."""
        scheduler = self.scheduler
        decoding = sum(s.computed >= s.prompt_length and not s.done for s in scheduler.running)
        decodes = max(1, cdiv(decoding, self._stages))
        near = chain(scheduler.running, islice(scheduler.waiting, scheduler.max_sequences))
        rows = sum(max(len(seq.tokens) - seq.computed - 1, 0) for seq in near if not seq.done)
        share = max(cdiv(rows, self._stages), _FEWEST_ROWS[self.runner.device.type])
        return scheduler.plan(decodes + share, decodes, overlap=False)
