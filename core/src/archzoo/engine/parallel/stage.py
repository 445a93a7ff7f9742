"""The runner of one pipeline stage."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from archzoo.distributed.coordinator import Coordinator
from archzoo.distributed.group import Wait
from archzoo.engine.runner import hooks
from archzoo.engine.runner.inputs import Inputs
from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.runner.sampler import Logprobs, SamplerMode, has_processors
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.layers.causal_lm import EMBEDDED
from archzoo.layers.parallel.stages import message_width, pack, unpack
from archzoo.layers.stream import Stream


class InFlight(Launched):
    """A step on its way through the stages. Its results come in one message from the last rank."""

    def __init__(self, own: Launched, coordinator: Coordinator, sending: list[Wait]) -> None:
        super().__init__(own.chunks, own.tokens, own.logprobs, own.event)
        self._hosts, self._transfers = coordinator.hosts, sending
        self._top = max(chunk.seq.request.sampling.top_logprobs for chunk in own.chunks)
        size = len(own.chunks), 2 + 2 * self._top
        self._message = torch.zeros(size, dtype=torch.float64, device="cpu")  # holds ids exactly
        self._unsent = coordinator.rank == coordinator.size - 1
        if not self._unsent:
            self._transfers.append(self._hosts.receive(self._message, coordinator.size - 1))

    def send_results(self) -> None:
        """On the last rank, wait for the step and send its results to the others."""
        if not self._unsent:
            return
        self._unsent, hosts, message = False, self._hosts, self._message
        super().wait()
        message[:, 0] = self.tokens[: len(message)]
        if self.logprobs is not None:
            sampled, top, ids = (part.double() for part in self.logprobs)
            message[:, 1:] = torch.cat([sampled[:, None], top, ids], 1)
        self._transfers += [hosts.send(message, rank) for rank in range(hosts.size - 1)]

    def wait(self) -> None:
        self.send_results()
        while self._transfers:
            self._transfers.pop()()
        super().wait()
        tokens, sampled, top, ids = self._message.split([1, 1, self._top, self._top], 1)
        self.tokens = tokens[:, 0].long()
        self.logprobs = Logprobs(sampled[:, 0], top, ids.long())


class StageRunner(Runner):
    """Transfers stay outside the forward pass, which a graph can therefore replay."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, coordinator = self.model, self.coordinator
        self._pipeline = pipeline = coordinator.pipeline
        self._blocks = model._stage or range(len(model.blocks))
        self._first, self._last = pipeline.rank == 0, pipeline.rank == pipeline.size - 1
        starts = coordinator.exchange("the stages", self._blocks.start)[:: coordinator.tensor.size]
        self._stage_of = [sum(s <= i for s in starts) - 1 for i in range(len(model.blocks))]
        self._graph_hidden = self._empty_hidden(self.max_graph_rows).zero_()
        self._hidden = self._graph_hidden
        """Where a step finds its hidden states and leaves them. A larger step has its own."""
        self._events: deque[torch.cuda.Event | None] = deque([None, None])
        self._previous: Callable[[], InFlight | None] = lambda: None

    def launch(self, plan: Plan) -> Launched:
        if (event := self._events.popleft()) is not None:  # the buffers allow for two steps
            event.synchronize()
        own, sending = self._launch_stage(plan)
        self._hidden = self._graph_hidden
        self._events.append(own.event)
        if (previous := self._previous()) is not None:
            previous.send_results()
        launched = InFlight(own, self.coordinator, sending)
        self._previous = weakref.ref(launched)
        if not self._pipeline.captures:  # the next receive will block the host
            launched.send_results()
        return launched

    def _launch_stage(self, plan: Plan) -> tuple[Launched, list[Wait]]:
        """Receive, run and send on."""
        chunks, pipeline = plan.chunks, self._pipeline
        if any(chunk.seq.skips_prefix_cache for chunk in chunks):
            return super().launch(plan), []
        if (rows := _rows(chunks)) > len(self._hidden):
            self._hidden = self._empty_hidden(rows)
        if not self._first:
            self._hidden[rows : 2 * rows + 16].zero_()  # padding rows
            pipeline.receive(self._hidden[:rows], pipeline.rank - 1)()
        launched = super().launch(plan)
        return launched, [] if self._last or has_processors(chunks) else [self._send_on(rows)]

    def _for_last_rows(self, tokens: Stream, inputs: Inputs) -> Stream:
        """A stage runs only some of the layers that write the cache, so it skips no rows."""
        return tokens

    def _forward(self, tokens: Stream, chunks: list[Chunk], has_host_code: bool) -> Stream | None:
        if has_host_code and any(chunk.seq.skips_prefix_cache for chunk in chunks):
            h = self._forward_with_hooks(tokens, chunks)
            return h if self._last else None
        model, hidden = self.model, self._hidden[: tokens.shape[0]]
        h = model._enter(tokens) if self._first else unpack(model, tokens, hidden, self._blocks[0])
        h = model._run(h, self._blocks)
        if not self._last:
            hidden.copy_(pack(model, h))
            return None
        h = model._leave(h)
        if has_host_code:
            hooks.serve_consumers(model, h, chunks)
        return h

    def _forward_with_hooks(self, tokens: Stream, chunks: list[Chunk]) -> Stream:
        """At each hook, and between stages, the hidden states are broadcast to every stage."""
        model, pipeline, blocks = self.model, self._pipeline, self._blocks_of(chunks)
        h, holder = tokens, 0
        if self._first:
            h = model._enter(tokens, partial(self._apply_hooks, chunks))
        elif hooks.is_hooked(chunks, EMBEDDED):  # every rank takes part in a hook's collectives
            rows = self._empty_hidden(tokens.shape[0])[:, : model.embed._hidden].zero_()
            self._apply_hooks(chunks, EMBEDDED, tokens.like(rows))
        for block in range(blocks.start, blocks.stop + 1):
            stage = self._stage_of[block] if block in blocks else holder
            if block == len(model.blocks):
                stage = pipeline.size - 1
            if stage != holder or hooks.is_hooked(chunks, block):
                holds = pipeline.rank == holder
                rows = pack(model, h) if holds else self._empty_hidden(tokens.shape[0])
                h = unpack(model, tokens, pipeline.broadcast(rows, holder), block)
                h = self._apply_hooks(chunks, block, h)
            if pipeline.rank == (holder := stage) and block in blocks:
                h = model._run(h, [block])
        if self._last and blocks.stop == len(model.blocks):
            h = model._leave(h)
            hooks.serve_consumers(model, h, chunks)
        return h

    def _finish_sampling(
        self, chunks: list[Chunk], inputs: Inputs, mode: SamplerMode
    ) -> Logprobs | None:
        """Only the last stage samples, unless logits processors need the logits on every rank."""
        if mode.processors:
            if not self._last and not any(chunk.seq.skips_prefix_cache for chunk in chunks):
                self._send_on(_rows(chunks))()
            self._pipeline.broadcast(self.sampler.kept_logits(len(chunks)), self._pipeline.size - 1)
        elif not self._last:
            return None
        return super()._finish_sampling(chunks, inputs, mode)

    def _send_on(self, rows: int) -> Wait:
        """A copy, as the next step may run before the next stage has received this one."""
        return self._pipeline.send(self._hidden[:rows].clone(), self._pipeline.rank + 1)

    def _empty_hidden(self, rows: int) -> Tensor:
        width = message_width(self.model, self.dtype)
        return torch.empty(rows, width, device=self.device, dtype=self.dtype)


def _rows(chunks: list[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)
