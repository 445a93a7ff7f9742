"""The loop: plan a step, queue it, and only then read the one before."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from archzoo.engine.kv_cache import layout
from archzoo.engine.request import Request
from archzoo.engine.runner import cuda_graphs
from archzoo.engine.runner.inputs import InputBuffers
from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.runner.warmup import warm_up
from archzoo.engine.scheduler import Scheduler
from archzoo.errors import ArchzooError
from archzoo.kernels.backend import Backend
from archzoo.kernels.specs import NO_TOKEN
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.rotary import Rotary


def not_finite(dtype: torch.dtype) -> ArchzooError:
    hint = "; float16 overflows easily, so try dtype='bfloat16'" if dtype == torch.float16 else ""
    return ArchzooError(f"the logits are not finite, or every token is banned{hint}")


class Engine:
    """Runs requests from any number of callers in shared steps. Whoever waits does the work."""

    def __init__(
        self,
        model: CausalLM,
        backend: Backend,
        *,
        max_length: int,
        cache_tokens: int | None,
        max_batch_tokens: int | None,
        beside: nn.Module | None = None,
    ) -> None:
        """The layers of a draft `beside` the model get their share of the cache."""
        if backend.deterministic:
            layout.refuse_state(model, "deterministic=True")
        self.device = model._device
        on_gpu = self.device.type == "cuda"
        page_size = layout.GPU_PAGE if on_gpu else layout.CPU_PAGE
        plan = layout.CachePlan(model, model._dtype, max_length, beside)
        tokens, states = map(self._agree, plan.sizes(self.device, cache_tokens, max_length))
        tokens, tables = -(-tokens // page_size) * page_size, len(plan.windows)
        self.cache_bytes = plan.nbytes(tokens * tables, states)
        self._allocate = partial(plan.allocate, tokens * tables, states, self.device)
        caches, self._released = self._allocate(), False
        rows = min(max_batch_tokens or (8192 if on_gpu else 1024), tokens)
        rotaries = layout.layers_of(model, Rotary)
        self.scheduler = Scheduler(
            tokens // page_size * tables, page_size, rows, rotaries, plan.windows, states
        )
        self.capacity = self.scheduler.tables.longest()
        """The longest sequence that the cache can hold."""
        longest = self.scheduler.tables.pages_for(min(self.capacity, max_length))
        buffers = InputBuffers(
            self.device, max(rows, cuda_graphs.MAX_ROWS), longest, page_size, tables
        )
        self.runner = self._new_runner(model, backend, caches, buffers)
        self.overlap = on_gpu
        """Queue each step before reading the last. A request that stops early wastes one step."""
        self._stream = torch.cuda.Stream(self.device) if on_gpu else None
        self._lock = threading.RLock()
        self._knocking: set[object] = set()
        self._stepping = False
        self._closed = False
        self._live: dict[Request, None] = {}
        self._unread: Launched | None = None
        if self._stream is not None and backend.runs_kernels:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with self._on_device():
                warm_up(self.runner, rows, max_length)

    @property
    def module(self) -> CausalLM:
        if self._closed:
            raise ArchzooError("the model is closed")
        return self.runner.model

    @property
    def busy(self) -> bool:
        return any(not request.done for request in self._live)

    @contextmanager
    def held(self) -> Iterator[None]:
        """No step runs meanwhile, on the host."""
        with self._turn():
            self._check_usable()
            yield

    @contextmanager
    def paused(self, drop_graphs: bool = False) -> Iterator[None]:
        """For a change to the model, which the body makes on the caller's own CUDA stream.

        The prefix cache is dropped, and live requests compute their keys again. Graphs stay valid
        only if the body writes in place.
        """
        with self.held():
            try:
                if self._stream is not None:
                    self._stream.synchronize()
                if drop_graphs:
                    self.runner.drop_graphs()
                with torch.inference_mode(False), torch.no_grad():
                    yield
            finally:
                self._recover()
                if self._stream is not None:
                    torch.cuda.current_stream(self.device).synchronize()

    def release_cache(self) -> None:
        """Free the cache and the graphs that point into it. The next step takes it again."""
        with self.paused(drop_graphs=True):
            self._released, self.runner.caches = True, {}

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Queue requests. On leaving, in whatever way, those not done are cancelled."""
        try:
            with self.held():
                if self._stream is not None:  # the caller may just have written to the weights
                    self._stream.wait_stream(torch.cuda.current_stream(self.device))
                self._live.update(dict.fromkeys(requests))
                self.scheduler.enqueue(requests)
            yield
        finally:
            for request in requests:
                request.done = True
            with self._turn():
                for request in requests:
                    self._live.pop(request, None)
                # The collector may close an abandoned stream in the middle of a step.
                if not self._stepping and not self._closed:
                    try:
                        self.scheduler.reap()
                    except BaseException:
                        self._recover()
                        raise
                    if not self._live:
                        self.scheduler.waiting.clear()

    def run(self, requests: Sequence[Request]) -> None:
        """Run requests to their end, or raise the first one's error."""
        with self.running(requests):
            for request in requests:
                while not request.done:
                    self.step()
                if request.error is not None:
                    raise request.error

    def step(self) -> None:
        with self.held():
            if self._released:
                self._take_cache()
            try:
                self._stepping = True
                with self._on_device():
                    self._step()
            except BaseException:
                self._recover()
                raise
            finally:
                self._stepping = False

    def close(self) -> None:
        with self.held():
            self._closed = True
            if self._stream is not None:
                self._stream.synchronize()
            self._unread = None
            del self.runner, self.scheduler, self._allocate

    def _agree(self, size: int) -> int:
        """A size that every rank can afford."""
        return size

    def _new_runner(
        self, model: CausalLM, backend: Backend, caches: dict[nn.Module, Any], buffers: InputBuffers
    ) -> Runner:
        return Runner(model, backend, caches, buffers)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The lock is not fair: a thread that steps in a loop has to make way for the others."""
        if self._knocking:
            time.sleep(1e-4)
        knock = object()
        try:
            self._knocking.add(knock)
            with self._lock:
                self._knocking.discard(knock)
                yield
        finally:
            self._knocking.discard(knock)

    def _take_cache(self) -> None:
        if self._stream is not None:  # the memory may just have been a trainer's
            torch.cuda.synchronize(self.device)
        with torch.inference_mode(False):
            self.runner.caches = self._allocate()
        self._released = False

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with (
            nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            torch.inference_mode(False),  # buffers made here outlive the caller's mode
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def _step(self) -> None:
        earlier, plan = self._unread, self.scheduler.plan()
        self._unread = launched = (
            self.runner.launch(plan) if plan.decodes or plan.prefills else None
        )
        if earlier is not None:
            self._collect(earlier)
        if launched is None:
            return
        for row, (request, _, _, last) in enumerate(launched.chunks):
            if last and request.generates:
                request.pending_row = row
        # Penalties and processors need the whole history before the next step is planned.
        if not self.overlap or any(chunk.request.needs_sync for chunk in launched.chunks):
            self._unread = None
            self._collect(launched)

    def _collect(self, launched: Launched) -> None:
        launched.wait()
        tokens = launched.tokens[: len(launched.chunks)].tolist()
        for row, (request, _, _, last) in enumerate(launched.chunks):
            if not last or request.done:
                continue
            request.pending_row = None
            if not request.generates:
                request.finish("length")
            elif tokens[row] == NO_TOKEN:
                request.fail(not_finite(self.runner.dtype))
            else:
                if request.wants_logprobs and launched.logprobs is not None:
                    sampled, top, ids = launched.logprobs
                    request.logprobs.append(sampled[row].item())
                    if k := request.sampling.top_logprobs:
                        best = zip(ids[row, :k].tolist(), top[row, :k].tolist(), strict=True)
                        request.top_logprobs.append(dict(best))
                request.accept(tokens[row])

    def _recover(self) -> None:
        """After an interrupt or an error inside a step, rebuild the state from the tokens."""
        self._unread = None
        self.scheduler.restart([request for request in self._live if not request.done])
        if self._stream is not None:
            self._stream.synchronize()

    def _check_usable(self) -> None:
        if self._closed:
            raise ArchzooError("the model is closed")
        if self._stepping:
            raise ArchzooError(
                "a model cannot be used from inside its own logits_processor or intercept"
            )
