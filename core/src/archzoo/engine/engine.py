"""Requests in, outputs out."""

import logging
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence, Set
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.guards import FairLock, ForkGuard, to_the_end
from archzoo.engine.loop import Loop
from archzoo.engine.offload import Offload
from archzoo.engine.options import EngineOptions
from archzoo.engine.parallel.lockstep import agree_on_requests
from archzoo.engine.request import Output, Request
from archzoo.engine.runner.runner import Runner
from archzoo.engine.sequence import Client, SequenceState
from archzoo.engine.stats import Stats
from archzoo.errors import BadRequest, EngineDead
from archzoo.layers.causal_lm import CausalLM
from archzoo.lora.stack import AdapterStack, NamedAdapter

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Engine:
    """Runs the requests of any number of clients in shared steps.

    It has no thread of its own: whichever client is waiting for outputs runs the next step. On
    several ranks, each must add, abort and step alike.
    """

    def __init__(
        self, options: EngineOptions, runner: Runner, coordinator: Coordinator, loop: Loop
    ) -> None:
        self.options, self.runner, self.coordinator, self.loop = options, runner, coordinator, loop
        self.scheduler = loop.scheduler
        self.capacity = self.scheduler.tables.longest()
        """The longest sequence that the KV cache can hold."""
        on_gpu = options.device.type == "cuda"
        self.fork_guard = ForkGuard(forkable=not on_gpu and coordinator.size == 1)
        self._lock = FairLock()
        self._stream = torch.cuda.Stream(options.device) if on_gpu else None
        self._clients: dict[Client, Callable[[], object]] = {}
        """Those that are connected, each with the function that disconnects it."""
        self._connections = 0
        self.adapters, self._offload = AdapterStack(), Offload(options.device)
        self._updating = self._closed = False
        self._stale = False
        """Whether the scheduler and the KV cache can no longer be trusted."""
        self._leave = weakref.finalize(self, _leave, runner, coordinator, self.fork_guard)

    @property
    def module(self) -> CausalLM:
        self._check_open()
        return self.runner.model

    @property
    def busy(self) -> bool:
        return any(not seq.done for seq in self._sequences())

    def add(self, requests: Sequence[Request], client: Client) -> None:
        """Queue requests. Their client must `disconnect` in the end."""
        agree_on_requests(self.coordinator, requests)
        sequences = [SequenceState(request, client) for request in requests]
        wanted = {request.adapter for request in requests if request.adapter}

        def adding() -> None:
            if not wanted <= self.adapters.held:  # removed or replaced since the call was made
                if self.adapters.displaced:
                    raise BadRequest("this call's adapter has given way to that of set_adapter")
                self.stack_adapters(self.adapters.named, wanted)
            self._update(partial(self._enqueue, client, sequences))

        self.locked(adding)

    def step(self, client: Client) -> list[Output]:
        """A client's new outputs. If others' steps have left it none, this runs a step first."""
        return self.locked(partial(self._update, partial(self._step, client)))

    def step_many(self, clients: Collection[Client]) -> list[tuple[Client, list[Output]]]:
        """`step` for several clients at once. It gives only those that have outputs."""
        return self.locked(partial(self._update, partial(self._step_many, clients)))

    def abort(self, request_id: int, client: Client) -> None:
        """The request gives no more outputs, and its pages are freed before the next step."""
        if (seq := client.sequences.pop(request_id, None)) is not None:
            seq.done = True

    def disconnect(self, client: Client) -> None:
        """Abort all of a client's requests.

        Ranks may drop a stream at different times, so on ranks this waits for the next barrier.
        """
        if (disconnect := self._clients.get(client)) is not None and self.fork_guard.usable:
            disconnect()

    def outputs(self, requests: Sequence[Request], client: Client) -> Generator[Output, None, None]:
        """Run requests to their end, or to the first error. Closing the generator aborts them."""
        try:
            self.add(requests, client)
            while client.sequences:
                for output in self.step(client):
                    if output.error is not None:
                        raise output.error
                    yield output
        finally:
            self.disconnect(client)

    def run(self, requests: Sequence[Request]) -> None:
        """For requests whose results go to their consumers and hooks."""
        with closing(self.outputs(requests, Client())) as outputs:
            for _ in outputs:
                pass

    def stats(self) -> Stats:
        def snapshot() -> Stats:
            self._check_open()
            self.coordinator.check()
            scheduler, pool = self.scheduler, self.scheduler.pool
            return replace(
                scheduler.stats,
                running=sum(not seq.done for seq in scheduler.running),
                waiting=sum(not seq.done for seq in scheduler.waiting),
                kv_cache_usage=1 - pool.available / pool.count,
            )

        return self._lock.call(snapshot)

    def locked(self, action: Callable[[], T], needs_weights: bool = True) -> T:
        """Run `action` between steps."""

        def checked() -> T:
            self._check_open()
            if self._updating:
                raise BadRequest(
                    "a model cannot be used from inside its own logits_processor or intercept"
                )
            if self._offload and needs_weights:
                self._offload.move_back()
                if self._stream is not None:
                    torch.cuda.current_stream(self.options.device).synchronize()
            return action()

        return self.fork_guard.call(partial(self._lock.call, checked))

    def modify(
        self, change: Callable[[], T], drop_graphs: bool = False, needs_weights: bool = True
    ) -> T:
        """Change the model between steps, on the caller's own CUDA stream.

        The prefix cache is dropped, and live requests recompute their KV. Graphs stay valid only
        if the change writes in place.
        """

        def modifying() -> T:
            self.coordinator.exchange("a change of the model")
            self._update(partial(self._on_device, self.loop.drain))
            try:
                self._synchronize()
                if drop_graphs:
                    self.runner.drop_graphs()
                with torch.inference_mode(False), torch.no_grad():
                    return change()
            finally:
                self._stale = True
                if self._stream is not None:
                    torch.cuda.current_stream(self.options.device).synchronize()
                self._update(self.scheduler.reap)

        return self.locked(modifying, needs_weights)

    def stack_adapters(
        self, named: Mapping[str, NamedAdapter], others: Set[NamedAdapter] = frozenset()
    ) -> None:
        """From now on the layers hold these adapters, and those of the requests under way."""

        def stacking() -> None:
            live = (seq.request.adapter for seq in self._sequences() if not seq.done)
            held = {*named.values(), *others, *filter(None, live)}
            self.adapters.hold(held, self.runner.drop_graphs)
            self.adapters.named, self.runner.buffers.adapted = named, bool(held)

        self.modify(partial(to_the_end, stacking))

    def finish_all(self) -> None:
        """Run the requests under way to their end. Their outputs wait for their clients."""

        def finishing() -> None:
            self.coordinator.exchange("finishing the requests")
            while self.busy:
                self._update(self._advance)

        self.locked(finishing)

    def release(self, weights: Callable[[], Iterable[torch.Tensor]] = tuple) -> None:
        """Free the KV cache, the graphs and these weights' memory, until they are next needed."""

        def free() -> None:
            self.runner.kv_cache.free()
            self._offload.move_out(weights())

        self.modify(free, drop_graphs=True, needs_weights=False)

    def warm_up(self) -> None:
        """Compile the kernels. Graphs are captured later, for the shapes that come up."""
        if self._stream is None or not self.runner.backend.runs_kernels:
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.options.device))
        steps = partial(self._on_device, partial(self.loop.warm_up, self.options.max_length))
        with self.runner.graphs.suspended() if self.runner.graphs else nullcontext():
            self.runner.backend.precompile(steps)
            steps()

    def close(self) -> None:
        def free() -> None:
            self._closed = True
            self._synchronize()
            del self.runner, self.scheduler, self.loop
            self.adapters, self._offload = AdapterStack(), Offload(self.options.device)
            self._leave()

        if self.fork_guard.usable:
            with self.coordinator.exclusive():
                self.locked(free, needs_weights=False)

    def _update(self, change: Callable[[], T]) -> T:
        """Under the lock, change the scheduler's state.

        If the change fails or is interrupted, the next one first rebuilds that state from the
        sequences' tokens. So Ctrl-C or running out of memory in one call harms no other.
        """
        try:
            self._updating = True
            if self._stale:
                _log.debug("dropping the prefix cache, and restarting the live requests")
                self._synchronize()
                self.loop.reset()
                self.scheduler.restart([seq for seq in self._sequences() if not seq.done])
            self._stale = True
            result = change()
            self._stale = False
            return result
        finally:
            self._updating = False

    def _enqueue(self, client: Client, sequences: list[SequenceState]) -> None:
        if client not in self._clients:
            client.number = self._connections = self._connections + 1
            self._clients[client] = self.coordinator.defer(partial(self._disconnect, client))
            self.fork_guard.calls.add(client)
        if self._stream is not None:  # the caller may just have written to the weights
            self._stream.wait_stream(torch.cuda.current_stream(self.options.device))
        client.sequences.update({seq.request.id: seq for seq in sequences})
        self.scheduler.waiting.extend(client, sequences)

    def _step(self, client: Client) -> list[Output]:
        if not client.updated:
            self._advance()
        return self._take_outputs(client)

    def _step_many(self, clients: Collection[Client]) -> list[tuple[Client, list[Output]]]:
        if not any(client.updated for client in clients):
            self._advance()
        return [(client, self._take_outputs(client)) for client in clients if client.updated]

    def _advance(self) -> None:
        if not self.runner.kv_cache.allocated:
            self._allocate_cache()
        self._on_device(self.loop.advance)

    def _take_outputs(self, client: Client) -> list[Output]:
        outputs = client.take_outputs()
        if outputs and (not client.sequences or any(output.error for output in outputs)):
            self._on_device(self.loop.drain)  # the call is over, and others' transfers may follow
        return outputs

    def _disconnect(self, client: Client) -> None:
        def remove() -> None:
            self._clients.pop(client, None)
            # The garbage collector may close an abandoned stream in the middle of a step.
            if not self._updating and not self._closed:
                self._update(self.scheduler.reap)

        for request_id in list(client.sequences):
            self.abort(request_id, client)
        self._lock.call(remove)
        self.fork_guard.calls.discard(client)
        client.updated = {}

    def _sequences(self) -> list[SequenceState]:
        return [seq for client in list(self._clients) for seq in list(client.sequences.values())]

    def _allocate_cache(self) -> None:
        cache = self.runner.kv_cache
        try:
            with self.coordinator.call("allocating the KV cache again"):
                if self._stream is not None:  # the memory may just have been a trainer's
                    torch.cuda.synchronize(self.options.device)
                cache.allocate()
        except BaseException:  # on any rank
            cache.free()
            raise

    def _on_device(self, work: Callable[[], None]) -> None:
        self.coordinator.check()
        with (
            self.coordinator.lockstep(),
            nullcontext() if self._stream is None else torch.cuda.stream(self._stream),
            torch.inference_mode(False),  # buffers made here outlive the caller's mode
            torch.no_grad(),
            torch.autocast(self.options.device.type, enabled=False),
        ):
            work()

    def _synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDead("the model is closed")


def _leave(runner: Runner, coordinator: Coordinator, fork_guard: ForkGuard) -> None:
    """On closing, dropping or exiting. NCCL lets go only of what no graph refers to."""
    if coordinator.size > 1 and fork_guard.usable:
        runner.graphs = None
        coordinator.close()
