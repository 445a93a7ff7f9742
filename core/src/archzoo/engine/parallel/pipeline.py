"""Keeping a pipeline's stages busy: as many steps are in flight as there are stages."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from archzoo.distributed.coordinator import GlooCoordinator
from archzoo.distributed.group import Wait
from archzoo.engine.parallel.tensor import RankedEngine, RankedRunner, has_processors, is_hooked
from archzoo.engine.request import Request
from archzoo.engine.runner import cuda_graphs, hooks
from archzoo.engine.runner.inputs import InputBuffers, Inputs
from archzoo.engine.runner.runner import Launched, Logprobs, Runner
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.errors import ArchzooError
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream

_FEWEST_ROWS = {"cpu": 32, "cuda": 256}
"""Prompts are not cut finer than this: such a step takes about as long as a smaller one."""


class PipelineEngine(RankedEngine):
    """Steps in flight hold different requests, or successive chunks of a prompt."""

    def __init__(
        self, model: CausalLM, backend: Backend, *, ranks: GlooCoordinator, **sizes: Any
    ) -> None:
        self.in_flight: deque[Launched] = deque()
        super().__init__(model, backend, ranks=ranks, **sizes)
        self._most_rows = self.scheduler.max_batch_tokens

    def run(self, requests: Sequence[Request]) -> None:
        try:
            super().run(requests)
        except Exception as error:
            if any(request.error is error for request in requests):
                self.drain()
            raise
        self.drain()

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

    def drain(self) -> None:
        with self.ranks.lockstep(), self._on_device():
            while self.in_flight:
                self._collect(self.in_flight.popleft())


def involves_all(chunks: Sequence[Chunk]) -> bool:
    """Whether the step calls the user's functions, for which all stages must be present."""
    return has_processors(chunks) or any(chunk.request.skips_prefix_cache for chunk in chunks)


class Passing(Launched):
    """A step on its way through the stages. Its results come in one message from the last rank."""

    def __init__(self, own: Launched, ranks: GlooCoordinator, sending: list[Wait]) -> None:
        super().__init__(own.chunks, own.tokens, own.logprobs, own.event)
        self._ranks, self._transfers = ranks, sending
        requests = [chunk.request for chunk in own.chunks]
        self._top = max(request.sampling.top_logprobs for request in requests)
        size = len(requests), 2 + 2 * self._top
        self._message = torch.zeros(size, dtype=torch.float64, device="cpu")  # holds ids exactly
        self._unsent = ranks.rank == ranks.size - 1
        if not self._unsent:
            self._transfers.append(ranks.hosts.receive(self._message, ranks.size - 1))

    def post(self) -> None:
        """On the last rank, wait for the step and send its results."""
        if not self._unsent:
            return
        self._unsent, ranks, message = False, self._ranks, self._message
        super().wait()
        message[:, 0] = self.tokens[: len(message)]
        if self.logprobs is not None:
            sampled, top, ids = (part.double() for part in self.logprobs)
            found = torch.cat([sampled[:, None], top, ids], 1)[: len(message)]
            message[: len(found), 1:] = found
        self._transfers += [ranks.hosts.send(message, rank) for rank in range(ranks.size - 1)]

    def wait(self) -> None:
        self.post()
        while self._transfers:
            self._transfers.pop()()
        super().wait()
        tokens, sampled, top, ids = self._message.split([1, 1, self._top, self._top], 1)
        self.tokens = tokens[:, 0].long()
        self.logprobs = Logprobs(sampled[:, 0], top, ids.long())


class StageRunner(RankedRunner):
    """Transfers stay outside the step itself, which a graph can therefore replay."""

    def __init__(self, ranks: GlooCoordinator, *arguments: Any) -> None:
        super().__init__(ranks, *arguments)
        model, self._line = self.model, ranks.pipeline
        self._blocks = model._stage or range(len(model.blocks))
        self._first, self._last = self._line.rank == 0, self._line.rank == self._line.size - 1
        starts = ranks.exchange("the stages", self._blocks.start)[:: ranks.tensor.size]
        self._stage_of = [sum(s <= i for s in starts) - 1 for i in range(len(model.blocks))]
        self._border = self._rows(cuda_graphs.MAX_ROWS).zero_()
        """Where a step finds its stream and leaves it. A larger step has a tensor of its own."""
        self._passed = self._border
        self._sending: list[Wait] | None = None
        self._events: deque[torch.cuda.Event | None] = deque([None, None])
        self._previous: Callable[[], Passing | None] = lambda: None

    def launch(self, plan: Plan, capture: bool = True) -> Launched:
        if self._sending is not None:  # a step with several ranges of blocks launches its parts
            return self._relay(plan, capture)
        if (event := self._events.popleft()) is not None:  # the buffers allow for two steps
            event.synchronize()
        self._sending = sending = list[Wait]()
        own = self._relay(plan, capture)
        self._sending, self._passed = None, self._border
        self._events.append(own.event)
        if (previous := self._previous()) is not None:
            previous.post()
        passing = Passing(own, self.ranks, sending)
        self._previous = weakref.ref(passing)
        if not self._line.captures:  # the next receive will hold up the host
            passing.post()
        return passing

    def _relay(self, plan: Plan, capture: bool) -> Launched:
        chunks, line = plan.decodes + plan.prefills, self._line
        if any(chunk.request.skips_prefix_cache for chunk in chunks):
            return super().launch(plan, capture)
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        self._passed = self._border if rows <= len(self._border) else self._rows(rows)
        if not self._first:
            self._passed[rows : 2 * rows + 16].zero_()  # padding rows
            line.receive(self._passed[:rows], line.rank - 1)()
        launched = super().launch(plan, capture)
        if not self._last and not has_processors(chunks):
            assert self._sending is not None
            self._sending.append(self._pass_on(rows))
        return launched

    def _forward(self, inputs: Inputs, chunks: list[Chunk]) -> Stream | None:
        if any(chunk.request.skips_prefix_cache for chunk in chunks):
            h = self._read(inputs, chunks)
            return h if self._last else None
        model, tokens = self.model, self._tokens(inputs)
        passed = self._passed[: tokens.shape[0]]
        h = model._run(model.embed(tokens) if self._first else tokens.like(passed), self._blocks)
        if not self._last:
            passed.copy_(self._checked(h))
            return None
        if any(chunk.request.consumer for chunk in chunks):
            hooks.serve_consumers(model, h, chunks)
        return h

    def _read(self, inputs: Inputs, chunks: list[Chunk]) -> Stream:
        """A pass with taps. At each of them, and between stages, every stage gets the stream."""
        model, line, blocks = self.model, self._line, chunks[0].request.blocks
        blocks = range(len(model.blocks)) if blocks is None else blocks
        tokens, holder = self._tokens(inputs), 0
        h = model.embed(tokens) if self._first else tokens
        for block in range(blocks.start, blocks.stop + 1):
            runs = self._stage_of[block] if block in blocks else holder
            if block == len(model.blocks):
                runs = line.size - 1
            if runs != holder or is_hooked(chunks, block):
                rows = self._checked(h) if line.rank == holder else self._rows(tokens.shape[0])
                h = self._hook(chunks, block, tokens.like(line.broadcast(rows, holder)))
            if line.rank == (holder := runs) and block in blocks:
                h = model._run(h, [block])
        if self._last:
            hooks.serve_consumers(model, h, chunks)
        return h

    def _sample_by_hand(
        self, chunks: list[Chunk], inputs: Inputs, truncate: bool
    ) -> Logprobs | None:
        if has_processors(chunks):
            if not self._last and not any(chunk.request.skips_prefix_cache for chunk in chunks):
                self._pass_on(sum(chunk.end - chunk.start for chunk in chunks))()
            assert self._logits is not None
            self._line.broadcast(self._logits[: len(chunks)], self._line.size - 1)
        elif not self._last:
            return None
        return super()._sample_by_hand(chunks, inputs, truncate)

    def _pass_on(self, rows: int) -> Wait:
        """A copy, as the next step may run before the next stage has taken this one."""
        return self._line.send(self._passed[:rows].clone(), self._line.rank + 1)

    def _rows(self, count: int) -> Tensor:
        return torch.empty(count, self.model.embed._hidden, device=self.device, dtype=self.dtype)

    def _checked(self, h: Stream) -> Tensor:
        if h.shape[1] != self.model.embed._hidden:
            raise ArchzooError(
                f"pipeline_parallel needs a stream as wide as the embedding between blocks, "
                f"{self.model.embed._hidden}, not {h.shape[1]}"
            )
        return h.tensor()
