"""Running one planned step on the device, without waiting for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from archzoo.engine import graphs
from archzoo.engine.inputs import InputBuffers, Inputs
from archzoo.engine.logit_edits import edit_logits
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES, Shape
from archzoo.kernels.specs import LayerCache
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Step, Stream


@dataclass
class Launched:
    """A queued step. Its results, one for each chunk, are valid after `wait`."""

    chunks: list[Chunk]
    tokens: Tensor
    logprobs: Tensor | None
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
        caches: Mapping[nn.Module, LayerCache],
        buffers: InputBuffers,
    ) -> None:
        self.model, self.backend, self.caches = model, backend, caches
        self.device, self.dtype = model._device, model._dtype
        self._on_gpu = self.device.type == "cuda"
        self.graphs = graphs.Graphs(self.device) if self._on_gpu else None
        self._buffers = buffers
        self._sampled = torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device=self.device)
        self._outboxes = [
            torch.zeros(MAX_SEQUENCES, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)
            for _ in range(2)
        ]
        self._logits: Tensor | None = None

    def launch(self, plan: Plan, capture: bool = True) -> Launched:
        chunks = plan.decodes + plan.prefills
        requests = [chunk.request for chunk in chunks]
        rows = len(plan.decodes) + sum(chunk.end - chunk.start for chunk in plan.prefills)
        shape = Shape(rows, len(chunks), bool(plan.decodes), bool(plan.prefills), _uneven(plan))
        reads = any(request.reader for request in requests)
        truncate = any(request.truncates for request in requests)
        hands_on = any(r.edits_logits or r.sampling.logprobs for r in requests)
        graphed = (
            self._on_gpu and self.backend.captures(shape) and rows <= graphs.MAX_ROWS and not reads
        )
        inputs = self._buffers.send(plan, graphs.pad(shape) if graphed else shape)
        self.backend.prepare(inputs.batch)
        if hands_on and self._logits is None:
            size = MAX_SEQUENCES, self.model.head.outputs
            self._logits = torch.empty(size, dtype=torch.float32, device=self.device)

        def step() -> None:
            h = self._forward(inputs)
            if reads:
                _read(h, chunks)
                if not any(request.generates for request in requests):
                    return
            if shape.prefills:
                h = h.like(h.tensor().index_select(0, inputs.last_rows))
            logits = self.model.logits(h)
            if hands_on:
                assert self._logits is not None
                self._logits[: len(logits)] = logits
            else:
                self.backend.sample(logits, inputs.draw, truncate, self._sampled[: len(logits)])

        if self.graphs is not None and graphed and capture:
            self.graphs.run((inputs.batch.shape, truncate, hands_on), step)
        else:
            step()
        logprobs = self._sample_by_hand(chunks, inputs, truncate) if hands_on else None
        self._outboxes.reverse()
        self._outboxes[0].copy_(self._sampled, non_blocking=True)
        event = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Launched(chunks, self._outboxes[0], logprobs, event)

    def _forward(self, inputs: Inputs) -> Stream:
        # A fresh memo: what a run computed must be computed again when it is captured.
        step = Step(self.backend, replace(inputs.batch, _memo={}), self.caches, self.dtype)
        ids = self.backend.feed(inputs.tokens, self._sampled)
        h: Stream = self.model(Stream(step, tuple(ids.shape), ids))
        return h

    def _sample_by_hand(self, chunks: list[Chunk], inputs: Inputs, truncate: bool) -> Tensor | None:
        """Sample after the host has had its say; return the tokens' raw log-probabilities."""
        assert self._logits is not None
        logits = self._logits[: inputs.batch.shape.sequences]
        raw = logits.log_softmax(-1) if any(c.request.sampling.logprobs for c in chunks) else None
        for row, (request, _, _, last) in enumerate(chunks):
            if last and request.edits_logits and request.generates and not request.done:
                try:
                    edit_logits(logits[row], request)
                except Exception as error:  # the user's code: it fails its own request alone
                    request.fail(error)
        tokens = self._sampled[: len(logits)]
        self.backend.sample(logits, inputs.draw, truncate, tokens)
        if raw is None:
            return None
        return raw.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0].to("cpu", non_blocking=True)


def _uneven(plan: Plan) -> bool:
    longest = plan.decodes[0].end if plan.decodes else 0
    return longest > 2048 and longest * len(plan.decodes) > 3 * sum(c.end for c in plan.decodes)


def _read(h: Stream, chunks: list[Chunk]) -> None:
    row = 0
    for request, start, end, _ in chunks:
        if request.reader is not None:
            request.reader(start, h.like(h.tensor()[row : row + end - start]))
        row += end - start
