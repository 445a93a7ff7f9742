"""Running one planned step on the device, without waiting for it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from archzoo.engine.runner import cuda_graphs, hooks
from archzoo.engine.runner.inputs import InputBuffers, Inputs
from archzoo.engine.runner.sampler import edit_logits
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES, Shape
from archzoo.kernels.reference.batch_invariant import BatchInvariantBackend, FixedShapes
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stateful import StateLayer
from archzoo.layers.stream import Step, Stream


class Logprobs(NamedTuple):
    """On the host: each row's sampled token's, and the likeliest tokens with theirs."""

    sampled: Tensor
    top: Tensor
    top_ids: Tensor


@dataclass
class Launched:
    """A queued step. Its results, one for each chunk, are valid after `wait`."""

    chunks: list[Chunk]
    tokens: Tensor
    logprobs: Logprobs | None
    event: torch.cuda.Event | None

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class Runner:
    """Holds the buffers that steps share. At most two steps may be unread at a time."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        caches: Mapping[nn.Module, Any],
        buffers: InputBuffers,
    ) -> None:
        self.model, self.backend, self.caches = model, backend, caches
        self.device, self.dtype = model._device, model._dtype
        self._on_gpu = self.device.type == "cuda"
        self.graphs = cuda_graphs.Graphs(self.device) if self._on_gpu else None
        self.buffers = buffers
        self._sampled = torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device=self.device)
        self._outboxes = [
            torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
            for _ in range(2)
        ]
        self._logits: Tensor | None = None
        self._captures = all(m._captures for m in model.modules() if isinstance(m, StateLayer))
        self._mode = FixedShapes() if isinstance(backend, BatchInvariantBackend) else nullcontext()

    def drop_graphs(self) -> None:
        """For when memory that they point at has moved. They are captured again as needed."""
        self._logits = None
        if self.graphs is not None:
            self.graphs = cuda_graphs.Graphs(self.device)

    def launch(self, plan: Plan, capture: bool = True) -> Launched:
        chunks = plan.decodes + plan.prefills
        requests = [chunk.request for chunk in chunks]
        reads = any(request.eager for request in requests)
        if reads and any(request.blocks is not None for request in requests):
            return self._launch_apart(plan)
        shape = shape_of(plan)
        truncate = any(request.truncates for request in requests)
        needs_logits = any(r.edits_logits or r.wants_logprobs for r in requests)
        graphed = self._graphed(shape) and not reads
        inputs = self._send(plan, cuda_graphs.pad(shape) if graphed else shape)
        self.backend.prepare(inputs.batch)
        if needs_logits and self._logits is None:
            size = MAX_SEQUENCES, self.model.head.outputs
            self._logits = torch.empty(size, dtype=torch.float32, device=self.device)

        def step() -> None:
            with self._mode:
                h = self._forward(inputs, chunks)
                if h is None or (reads and not any(request.generates for request in requests)):
                    return
                if shape.prefills:
                    h = h.like(h.tensor().index_select(0, inputs.last_rows))
                logits = self.model.logits(h)
            if needs_logits:
                assert self._logits is not None
                self._logits[: len(logits)] = logits
            else:
                self.backend.sample(logits, inputs.draw, truncate, self._sampled[: len(logits)])

        if self.graphs is not None and graphed and capture:
            self.graphs.run((inputs.batch.shape, truncate, needs_logits), step)
        else:
            step()
        logprobs = self._sample_by_hand(chunks, inputs, truncate) if needs_logits else None
        self._outboxes.reverse()
        self._outboxes[0].copy_(self._sampled, non_blocking=True)
        event = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Launched(chunks, self._outboxes[0], logprobs, event)

    def _graphed(self, shape: Shape) -> bool:
        able = self.graphs is not None and self._captures and self.backend.captures(shape)
        return able and shape.rows <= cuda_graphs.MAX_ROWS

    def _launch_apart(self, plan: Plan) -> Launched:
        """Each range of blocks gets a pass of its own. None of those samples a token."""
        plans: dict[tuple[int, int] | None, Plan] = {}
        for kind, chunks in enumerate(plan):
            for chunk in chunks:
                blocks = chunk.request.blocks  # all empty ranges are equal, so they make no key
                key = None if blocks is None else (blocks.start, blocks.stop)
                plans.setdefault(key, Plan([], []))[kind].append(chunk)
        whole, done = plans.pop(None, None), []
        for part in plans.values():
            if self._on_gpu:  # the input buffers allow for one pass a step
                torch.cuda.current_stream().synchronize()
            inputs = self._send(part, shape_of(part))
            self.backend.prepare(inputs.batch)
            with self._mode:
                self._read(inputs, part.decodes + part.prefills)
            done += part.decodes + part.prefills
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        if whole is None:
            return Launched(done, self._outboxes[0], None, None)
        launched = self.launch(whole)
        return replace(launched, chunks=launched.chunks + done)

    def _send(self, plan: Plan, shape: Shape) -> Inputs:
        return self.buffers.send(plan, shape)

    def _forward(self, inputs: Inputs, chunks: list[Chunk]) -> Stream | None:
        """The stream before the final norm; None where another rank has it."""
        if any(chunk.request.eager for chunk in chunks):
            return self._read(inputs, chunks)
        h: Stream = self.model(self._tokens(inputs))
        return h

    def _read(self, inputs: Inputs, chunks: list[Chunk]) -> Stream:
        """A forward pass for requests with taps or readers."""
        model, tokens, blocks = self.model, self._tokens(inputs), chunks[0].request.blocks
        if any(chunk.request.skips_prefix_cache for chunk in chunks):
            blocks = range(len(model.blocks)) if blocks is None else blocks
            h = model._walk(tokens, blocks, partial(hooks.apply_hooks, chunks))
        else:
            h = model(tokens)
        hooks.serve_consumers(model, h, chunks)
        return h

    def _tokens(self, inputs: Inputs) -> Stream:
        # A fresh memo: what a run computed must be computed again when it is captured.
        step = Step(self.backend, replace(inputs.batch, _memo={}), self.caches, self.dtype)
        ids = self.backend.resolve_tokens(inputs.tokens, self._sampled)
        return Stream(step, tuple(ids.shape), ids)

    def _sample_by_hand(
        self, chunks: list[Chunk], inputs: Inputs, truncate: bool
    ) -> Logprobs | None:
        """Sample after the host has had its say; return the tokens' raw log-probabilities."""
        assert self._logits is not None
        logits = self._logits[: inputs.batch.shape.sequences]
        raw = hooks.log_softmax(logits) if any(c.request.wants_logprobs for c in chunks) else None
        self._edit(logits, chunks)
        tokens = self._sampled[: len(logits)]
        self.backend.sample(logits, inputs.draw, truncate, tokens)
        if raw is None:
            return None
        sampled = raw.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        top = raw.topk(max(chunk.request.sampling.top_logprobs for chunk in chunks))
        return Logprobs(*(x.to("cpu", non_blocking=True) for x in (sampled, *top)))

    def _edit(self, logits: Tensor, chunks: list[Chunk]) -> None:
        for row, (request, _, _, last) in enumerate(chunks):
            if last and request.edits_logits and request.generates and not request.done:
                try:
                    edit_logits(logits[row], request)
                except Exception as error:  # the user's code: it fails its own request alone
                    request.fail(error)


def shape_of(plan: Plan) -> Shape:
    decodes, prefills = plan
    rows = len(decodes) + sum(chunk.end - chunk.start for chunk in prefills)
    chained = len({chunk.request for chunk in decodes}) < len(decodes)
    sequences = len(decodes) + len(prefills)
    return Shape(rows, sequences, bool(decodes), bool(prefills), _uneven(plan), chained)


def _uneven(plan: Plan) -> bool:
    longest = plan.decodes[0].end if plan.decodes else 0
    return longest > 2048 and longest * len(plan.decodes) > 3 * sum(c.end for c in plan.decodes)
