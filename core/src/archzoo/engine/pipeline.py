"""Keeping a pipeline's stages busy: as many steps are in flight as there are stages."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from torch import nn

from archzoo.engine.inputs import InputBuffers
from archzoo.engine.ranked import RankedEngine
from archzoo.engine.ranks import Joined
from archzoo.engine.request import Request
from archzoo.engine.runner import Launched, Runner
from archzoo.engine.scheduler import Plan
from archzoo.engine.stage import StageRunner, involves_all
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.causal_lm import CausalLM

_FEWEST_ROWS = {"cpu": 32, "cuda": 256}
"""Prompts are not cut finer than this: such a step takes about as long as a smaller one."""


class PipelineEngine(RankedEngine):
    """Steps in flight hold different requests, or successive chunks of a prompt."""

    def __init__(self, model: CausalLM, backend: Backend, *, ranks: Joined, **sizes: Any) -> None:
        self.in_flight: deque[Launched] = deque()
        super().__init__(model, backend, ranks=ranks, **sizes)
        self._most_rows = self.scheduler.max_batch_tokens

    def run(self, requests: Sequence[Request]) -> None:
        try:
            super().run(requests)
        except Exception as error:
            if any(request.error is error for request in requests):
                self._land()
            raise
        self._land()

    def close(self) -> None:
        super().close()
        self.in_flight.clear()

    def _new_runner(
        self, model: CausalLM, backend: Backend, caches: dict[nn.Module, Any], buffers: InputBuffers
    ) -> Runner:
        return StageRunner(self.ranks, model, backend, caches, buffers)

    def _advance(self) -> None:
        """Launch a step if there is one, and read the oldest when no other could follow."""
        plan = self._plan()
        chunks = plan.decodes + plan.prefills
        alone = involves_all(chunks)
        while alone and self.in_flight:
            self._collect(self.in_flight.popleft())
        if chunks:
            self.in_flight.append(launched := self.runner.launch(plan))
            for row, (request, _, _, last) in enumerate(launched.chunks):
                if last and request.generates:
                    request.pending_row = row
        full = len(self.in_flight) == self.ranks.pipeline.size
        if self.in_flight and (alone or full or not chunks):
            self._collect(self.in_flight.popleft())

    def _plan(self) -> Plan:
        """Each step takes its share of the decoding requests, and of the prompts still to run."""
        scheduler, stages = self.scheduler, self.ranks.pipeline.size
        decoding = sum(r.computed >= r.prompt_length and not r.done for r in scheduler.running)
        limit = max(1, -(-decoding // stages))
        near = chain(scheduler.running, islice(scheduler.waiting, MAX_SEQUENCES))
        rows = sum(max(len(r.tokens) - r.computed - 1, 0) for r in near if not r.done)
        share = max(-(-rows // stages), _FEWEST_ROWS[self.device.type])
        scheduler.max_batch_tokens = min(limit + share, self._most_rows)
        return scheduler.plan(limit, overlap=False)

    def _land(self) -> None:
        with self.ranks.lockstep(), self._on_device():
            while self.in_flight:
                self._collect(self.in_flight.popleft())
