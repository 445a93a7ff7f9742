"""The engine of a model on several ranks. They have the same requests, so they plan alike."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from archzoo.distributed.coordinator import GlooCoordinator, describe
from archzoo.engine.engine import Engine
from archzoo.engine.request import Request
from archzoo.engine.runner import hooks
from archzoo.engine.runner.inputs import InputBuffers, Inputs
from archzoo.engine.runner.runner import Launched, Runner
from archzoo.engine.scheduler import Chunk
from archzoo.errors import ArchzooError
from archzoo.kernels.backend import Backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stream import Stream


class RankedRunner(Runner):
    """The user's functions run on every rank. Where they disagree, a stage's first decides."""

    def __init__(self, ranks: GlooCoordinator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.ranks = ranks
        if not ranks.tensor.captures:
            self.graphs = None

    def _read(self, inputs: Inputs, chunks: list[Chunk]) -> Stream:
        model, blocks = self.model, chunks[0].request.blocks
        blocks = range(len(model.blocks)) if blocks is None else blocks
        if not any(chunk.request.skips_prefix_cache for chunk in chunks):
            return super()._read(inputs, chunks)
        h = model._walk(self._tokens(inputs), blocks, partial(self._hook, chunks))
        hooks.serve_consumers(model, h, chunks)
        return h

    def _hook(self, chunks: list[Chunk], block: int, h: Stream) -> Stream:
        if not is_hooked(chunks, block):
            return h
        h = hooks.apply_hooks(chunks, block, h)
        self._share_failures(chunks)
        return h.like(self.ranks.tensor.broadcast(h.tensor(), 0))

    def _edit(self, logits: Tensor, chunks: list[Chunk]) -> None:
        super()._edit(logits, chunks)
        if has_processors(chunks):
            self._share_failures(chunks)
            self.ranks.tensor.broadcast(logits, 0)
            return
        for request, *_ in chunks:
            if request.error is not None and not request.skips_prefix_cache:
                raise request.error  # not from the user's code, so unknown to the other ranks

    def _share_failures(self, chunks: list[Chunk]) -> None:
        requests = [chunk.request for chunk in chunks]
        own = [(i, describe(r.error)) for i, r in enumerate(requests) if r.error is not None]
        for rank, failures in zip(
            self.ranks.members, self.ranks.exchange("a step", own), strict=True
        ):
            for index, error in failures:
                if requests[index].error is None:
                    requests[index].fail(ArchzooError(f"rank {rank} failed: {error}"))


class RankedEngine(Engine):
    """Whatever changes the scheduler's state happens at a meeting, and so alike on every rank."""

    def __init__(
        self, model: CausalLM, backend: Backend, *, ranks: GlooCoordinator, **sizes: Any
    ) -> None:
        self.ranks = ranks
        self._claimants = 1 if sizes["cache_tokens"] else ranks.on_this_gpu
        super().__init__(model, backend, **sizes)
        self._leave = weakref.finalize(self, _leave, self.runner, ranks)

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Ranks may drop a stream at different times, so requests are cancelled at a meeting."""
        self.ranks.exchange(f"{len(requests)} requests with the digest {_digest(requests)}")
        with ExitStack() as stack:
            stack.enter_context(super().running(requests))
            cancel = self.ranks.defer(stack.pop_all().close)
        try:
            yield
        finally:
            cancel()

    @contextmanager
    def paused(self, drop_graphs: bool = False) -> Iterator[None]:
        with self.held():
            self.ranks.exchange("a change of the model")
            self.drain()
            with super().paused(drop_graphs):
                yield

    def close(self) -> None:
        with self.ranks.exclusive():
            super().close()
            self._leave()

    def _agree(self, size: int) -> int:
        share = max(size // self._claimants, min(size, 2))
        smallest: int = min(self.ranks.exchange("the size of the cache", share))
        return smallest

    def _new_runner(
        self, model: CausalLM, backend: Backend, caches: dict[nn.Module, Any], buffers: InputBuffers
    ) -> Runner:
        return RankedRunner(self.ranks, model, backend, caches, buffers)

    def _take_cache(self) -> None:
        with self.ranks.call("taking the cache again"):
            super()._take_cache()
            self._released = True  # until every rank has its own
        self._released = False

    def _step(self) -> None:
        self.ranks.check()
        with self.ranks.lockstep():
            self._advance()

    def _advance(self) -> None:
        super()._step()

    def drain(self) -> None:
        """Finish the steps that other ranks have a part in."""

    def _collect(self, launched: Launched) -> None:
        launched.wait()
        self.ranks.check()  # a collective that was aborted has left garbage
        super()._collect(launched)


def is_hooked(chunks: Sequence[Chunk], block: int) -> bool:
    return any(block in chunk.request.hooks for chunk in chunks)


def has_processors(chunks: Sequence[Chunk]) -> bool:
    return any(c.request.edits_logits and c.request.sampling._processors() for c in chunks)


def _leave(runner: Runner, ranks: GlooCoordinator) -> None:
    """On closing, dropping or exiting. NCCL lets go only of what no graph refers to."""
    runner.graphs = None
    ranks.close()


def _digest(requests: Sequence[Request]) -> str:
    """Of all that decides which steps run, and what they give."""
    digest = hashlib.blake2b(digest_size=4)
    options: dict[int, Any] = {}
    for r in requests:
        if id(r.sampling) not in options:
            stated = r.sampling.model_dump(exclude={"logits_processor"})
            options[id(r.sampling)] = repr([stated, len(r.sampling._processors())])
        consumer = r.consumer and (r.consumer.kind, r.consumer.first)
        rest = options[id(r.sampling)], r.limit, sorted(r.end_tokens), sorted(r.hooks), r.blocks
        digest.update(r.tokens.tobytes() + r.draw + repr([*rest, consumer]).encode())
    return digest.hexdigest()
