"""Running one planned step on the device, without waiting for it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.kv_cache.layout import KVCache, layers_of
from archzoo.engine.parallel.lockstep import share_failures
from archzoo.engine.request import Site
from archzoo.engine.runner import cuda_graphs, hooks, inside_blocks
from archzoo.engine.runner.inputs import InputBuffers, Inputs, shape_of
from archzoo.engine.runner.last_rows import LastRowsBackend, min_skipped_rows
from archzoo.engine.runner.routing_log import RoutingLog, StepRouting
from archzoo.engine.runner.sampler import Logprobs, Sampler, SamplerMode, apply_processors
from archzoo.engine.runner.shared_prefixes import prefix_groups
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import FEW_GROUPS
from archzoo.kernels.reference.batch_invariant import BatchInvariantBackend, FixedShapes
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.recurrent import Recurrent
from archzoo.layers.stateful import StatefulLayer
from archzoo.layers.stream import Step, Stream


@dataclass
class Launched:
    """A queued step. Its results, one for each chunk, are valid after `wait`."""

    chunks: list[Chunk]
    tokens: Tensor
    logprobs: Logprobs | None
    event: torch.cuda.Event | None
    routing: StepRouting | None = None

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class Runner:
    """Holds the model and the buffers that steps share. At most two steps may be unread."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        kv_cache: KVCache,
        buffers: InputBuffers,
        sampler: Sampler,
        coordinator: Coordinator,
    ) -> None:
        self.model, self.backend, self.kv_cache = model, backend, kv_cache
        self.buffers, self.sampler, self.coordinator = buffers, sampler, coordinator
        self.device, self.dtype = model._device, model._dtype
        self._on_gpu = self.device.type == "cuda"
        capturable = self._on_gpu and coordinator.tensor.captures and self.can_capture(model)
        self.graphs = cuda_graphs.Graphs(self.device) if capturable else None
        self.max_graph_rows = cuda_graphs.max_rows(model._width, buffers.rows)
        self.eager = False
        """Run every step unpadded and without a graph."""
        self.observers: list[Callable[[list[Chunk]], None]] = []
        """Each is told what a forward pass of the model holds, before it runs."""
        self.aux_hidden: hooks.AuxHiddenStates | None = None
        """Set by a proposer that reads the model's hidden states."""
        self.min_skipped_rows = min_skipped_rows(backend)
        self._writers = [m for m in layers_of(model, StatefulLayer) if m._owner is m]
        invariant = isinstance(backend, BatchInvariantBackend)
        self.torch_mode = FixedShapes() if invariant else nullcontext()
        self._host_tokens = [
            torch.zeros_like(sampler.sampled, device="cpu", pin_memory=self._on_gpu)
            for _ in range(2)
        ]

    def can_capture(self, model: CausalLM) -> bool:
        """False if any layer runs sequence by sequence, from indices on the host."""
        exact = layers_of(model, Recurrent) if self.backend.deterministic else []
        has_kernels = all(getattr(module, "_captures", True) for module in model.modules())
        return has_kernels and all(layer.deterministic_kernel for layer in exact)

    def drop_graphs(self) -> None:
        """For when memory that they point at has moved. They are captured again as needed."""
        if self.graphs is not None:
            self.graphs = cuda_graphs.Graphs(self.device)
        self.sampler.free()
        if self.aux_hidden is not None:
            self.aux_hidden.buffer = None

    def launch(self, plan: Plan) -> Launched:
        """Queue the forward pass, the sampling, and the copy of the tokens to the host."""
        chunks, sampler, backend = plan.chunks, self.sampler, self.backend
        has_host_code = any(chunk.seq.eager for chunk in chunks)
        sites = self._graph_splits(plan) if has_host_code else frozenset()
        eager = has_host_code and not sites
        inputs = self._send_target(plan, eager)
        mode = sampler.prepare(chunks)
        fill_bitmask = sampler.start_bitmask() if mode.masks else None
        routed = any(chunk.seq.routing for chunk in chunks)
        log = self._routing_log if routed else None
        wants_every_row = has_host_code or routed or self.eager or self.aux_hidden is not None

        def step() -> None:
            with self.torch_mode, nullcontext() if has_host_code else backend.without_autograd():
                tokens = self.token_stream(inputs)
                tokens = tokens if log is None else log.attach(tokens)
                tokens = tokens if wants_every_row else self._for_last_rows(tokens, inputs)
                h = self._forward(tokens, chunks, has_host_code)
                if h is None or (eager and not any(chunk.seq.generates for chunk in chunks)):
                    return
                logits = self.model.logits(last_rows(h, inputs))
            if mode.keeps_logits:
                sampler.kept_logits(len(logits)).copy_(logits)
            if not mode.waits_for_host:
                sampler.sample(logits, inputs.sampling, mode)

        def edit(site: Site, rows: Tensor) -> None:
            h = Stream(self._step(inputs), tuple(rows.shape), rows)
            rows.copy_(self._edited(chunks, site, h))

        self.run(("forward", mode, routed, sites), inputs, step, edit)
        if fill_bitmask is not None:
            fill_bitmask()
        logprobs = self._finish_sampling(chunks, inputs, mode)
        self._host_tokens.reverse()
        self._host_tokens[0].copy_(sampler.sampled, non_blocking=True)
        routing = None if log is None else log.to_host(chunks)
        event = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Launched(chunks, self._host_tokens[0], logprobs, event, routing)

    def run_partial(self, plan: Plan) -> None:
        """Run requests that all ask for the same range of blocks, and wait. None is sampled."""
        self._synchronize()  # the input buffers allow for two unread passes, and may have had them
        inputs = self._send_target(plan, eager=True)
        with self.torch_mode:
            self._forward_with_hooks(self.token_stream(inputs), plan.chunks)
        self._synchronize()

    def send(
        self,
        buffers: InputBuffers,
        plan: Plan,
        tokens: Sequence[int] | None = None,
        eager: bool = False,
    ) -> Inputs:
        """Queue the copy of a pass's inputs, padded to a graph's shape if one can run it."""
        shape, groups = shape_of(plan), []
        if self.backend.cascades and not shape.chained:
            groups = prefix_groups(plan.decodes, buffers.page_size)
        if groups:
            shape = shape._replace(cascade=True, few_groups=len(groups) <= FEW_GROUPS)
        graphed = self.graphs is not None and not (eager or self.eager)
        graphed = graphed and shape.rows <= self.max_graph_rows and self.backend.captures(shape)
        inputs = buffers.send(plan, cuda_graphs.pad(shape) if graphed else shape, tokens, groups)
        inputs.batch.max_length = buffers.max_length if graphed else None
        self.backend.prepare(inputs.batch)
        return inputs._replace(graphed=graphed)

    def run(
        self,
        key: Hashable,
        inputs: Inputs,
        step: Callable[[], None],
        edit: cuda_graphs.Edit | None = None,
    ) -> None:
        """Run `step`, as a CUDA graph if the inputs allow. The key and the shape identify it."""
        if self.graphs is not None and inputs.graphed:
            self.graphs.run((key, inputs.batch.shape), step, edit)
        else:
            step()

    def token_stream(self, inputs: Inputs) -> Stream:
        ids = self.backend.resolve_tokens(inputs.tokens, self.sampler.sampled)
        return Stream(self._step(inputs), tuple(ids.shape), ids)

    @cached_property
    def _routing_log(self) -> RoutingLog:
        return RoutingLog(self.model, self.buffers.rows, self.device)

    def _step(self, inputs: Inputs) -> Step:
        # A fresh memo: what a run computed must be computed again when it is captured.
        batch = replace(inputs.batch, _memo={})
        return Step(self.backend, batch, self.kv_cache.layers, self.dtype)

    def _graph_splits(self, plan: Plan) -> frozenset[Site]:
        """The hooks' sites, if they alone keep the step from being one CUDA graph.

        Only decoding is split: a prompt's shape seldom returns with the same sites.
        """
        if plan.prefills or self.coordinator.pipeline.size > 1:
            return frozenset()
        special = [chunk.seq for chunk in plan.decodes if chunk.seq.eager]
        if any(seq.request.consumer or seq.request.probes or not seq.generated for seq in special):
            return frozenset()
        return frozenset(site for seq in special for site in seq.request.hooks)

    def _send_target(self, plan: Plan, eager: bool) -> Inputs:
        for observer in self.observers:
            observer(plan.chunks)
        return self.send(self.buffers, plan, eager=eager)

    def _forward(self, tokens: Stream, chunks: list[Chunk], has_host_code: bool) -> Stream | None:
        """The stream before the final norm; None where another pipeline stage has it."""

        def forward() -> Stream:
            if has_host_code and any(chunk.seq.skips_prefix_cache for chunk in chunks):
                return self._forward_with_hooks(tokens, chunks)
            h: Stream = self.model(tokens)
            if has_host_code:
                hooks.serve_consumers(self.model, h, chunks)
            return h

        return forward() if self.aux_hidden is None else self.aux_hidden.record(forward)

    def _for_last_rows(self, tokens: Stream, inputs: Inputs) -> Stream:
        """The same tokens, in a step of which only the rows to sample from are wanted."""
        step, shape = tokens._step, inputs.batch.shape
        if shape.rows - shape.sequences < self.min_skipped_rows:
            return tokens
        backend = LastRowsBackend(self.backend, step.batch, self._writers, inputs.last_rows)
        return Stream(replace(step, backend=cast(Backend, backend)), tokens.shape, tokens.tensor())

    def _forward_with_hooks(self, tokens: Stream, chunks: list[Chunk]) -> Stream:
        hook = partial(self._apply_hooks, chunks)
        tokens = inside_blocks.with_probes(tokens, chunks)
        with inside_blocks.sublayer_hooks(self.model, chunks, hook):
            h = self.model._walk(tokens, self._blocks_of(chunks), hook)
        hooks.serve_consumers(self.model, h, chunks)
        return h

    def _blocks_of(self, chunks: list[Chunk]) -> range:
        blocks = chunks[0].seq.request.blocks
        return range(len(self.model.blocks)) if blocks is None else blocks

    def _apply_hooks(self, chunks: list[Chunk], site: Site, h: Stream) -> Stream:
        if not hooks.is_hooked(chunks, site):
            return h
        if self.graphs is not None and self.graphs.capturing:
            return h.like(self.graphs.split(site, h.tensor()))
        return h.like(self._edited(chunks, site, h))

    def _edited(self, chunks: list[Chunk], site: Site, h: Stream) -> Tensor:
        """User code runs on every rank. Where they disagree, a stage's first rank decides."""
        edited = hooks.apply_hooks(chunks, site, h)
        share_failures(self.coordinator, chunks)
        return self.coordinator.tensor.broadcast(edited, 0)

    def _finish_sampling(
        self, chunks: list[Chunk], inputs: Inputs, mode: SamplerMode
    ) -> Logprobs | None:
        """Sample from the kept logits, if the forward pass could not."""
        sampler = self.sampler
        if mode.waits_for_host:
            logits = sampler.kept_logits(inputs.batch.shape.sequences)
            if mode.processors:
                logits = sampler.edited(logits, mode).clone()
                apply_processors(logits, chunks)
                share_failures(self.coordinator, chunks)
                sampler.draw(self.coordinator.tensor.broadcast(logits, 0), inputs.sampling, mode)
            else:
                sample = partial(sampler.sample, logits, inputs.sampling, mode)
                self.run(("sample", mode), inputs, sample)
        return sampler.logprobs(chunks, inputs.sampling, mode) if mode.logprobs else None

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()


def last_rows(h: Stream, inputs: Inputs) -> Stream:
    """Each sequence's last row, which is the one to sample from."""
    if not inputs.batch.shape.prefills:
        return h
    return h.like(h.tensor().index_select(0, inputs.last_rows))
