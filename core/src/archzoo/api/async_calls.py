"""The model's async calls."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal, TypeVar, cast

from torch import Tensor

from archzoo.api.calls import Form, jobs_of
from archzoo.api.engine_thread import Call, EngineThread
from archzoo.api.generate import Job, longest_first
from archzoo.api.leader import Leader
from archzoo.api.prompts import Conversation, Prompt, Prompts, Texts
from archzoo.api.requests import RequestBuilder
from archzoo.api.results import Completion, Delta, Scores
from archzoo.api.work import Work
from archzoo.errors import BadRequest, Unsupported

T = TypeVar("T")


class AsyncCalls(ABC):
    """A base of `Model`. Each call takes the arguments of the one that it is named after.

    Prompts are tokenized in a worker thread and steps run in the engine thread, so the event loop
    only detokenizes. A cancelled call returns once its pages are free, after at most one step.
    """

    _leader: Leader | None = None

    async def agenerate(
        self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any
    ) -> list[Completion]:
        """`generate`, for asyncio. Cancelling the task cancels the requests."""
        return await self._acomplete("prompts", prompts, max_new_tokens, options)

    async def achat(
        self,
        conversations: Conversation | Sequence[Conversation],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`chat`, for asyncio. Cancelling the task cancels the requests."""
        return await self._acomplete("conversations", conversations, max_new_tokens, options)

    async def astream(
        self,
        prompt: Prompt | Prompts | Conversation | Sequence[Conversation],
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> AsyncGenerator[Delta, None]:
        """Yield what a completion gains as it grows; its last delta has the finish reason.

        With several prompts, or with `n`, `Delta.index` tells the samples apart. Closing the
        iterator, or cancelling the task that waits on it, cancels the requests.
        """
        arguments = options | {"prompts": prompt, "max_new_tokens": max_new_tokens}
        async with self._running("stream", arguments) as (call, thread):
            jobs = _Jobs(call, thread)
            while not jobs.ended:
                for job in await jobs.changed():
                    yield job.delta()

    async def ascore(
        self, prompts: Texts, start: int | Sequence[int] = 1, top_k: int = 0, **options: Any
    ) -> list[Scores]:
        """`score`, for asyncio."""
        arguments = options | {"prompts": prompts, "start": start, "top_k": top_k}
        return cast(list[Scores], await self._result("score", arguments))

    async def aembed(
        self,
        prompts: Texts,
        pooling: Literal["last", "mean"] | None = None,
        normalize: bool = True,
        **options: Any,
    ) -> Tensor:
        """`embed`, for asyncio."""
        arguments = options | {"prompts": prompts, "pooling": pooling, "normalize": normalize}
        return cast(Tensor, await self._result("embed", arguments))

    def lead(self, function: Callable[[], T]) -> T | None:
        """Make async calls on several ranks. Every rank calls this, and the first runs `function`.

        Until it returns, the others take part in its async calls; they then return None. In a
        single process this is just `function()`.
        """
        engine = self._builder.engine
        if engine.coordinator.size == 1:
            return function()
        if self._leader is not None:
            raise BadRequest("model.lead is already under way")
        self._leader = Leader(engine, self._prepare)
        try:
            return self._leader.run(function)
        finally:
            self._leader = None

    @property
    @abstractmethod
    def _builder(self) -> RequestBuilder: ...

    @property
    @abstractmethod
    def _engine_thread(self) -> EngineThread: ...

    @abstractmethod
    def _catch_up(self) -> None:
        """Before a call: take account of weights that were changed from outside."""

    @abstractmethod
    def _scoring(self, prompts: Texts, start: Any, top_k: int) -> Work[list[Scores]]: ...

    @abstractmethod
    def _embedding(self, prompts: Texts, pooling: Any, normalize: bool) -> Work[Tensor]: ...

    def _prepare(self, method: str, arguments: dict[str, Any]) -> Work[Any]:
        self._catch_up()
        if method in ("score", "embed"):
            return (self._scoring if method == "score" else self._embedding)(**arguments)
        form, prompts = (
            cast(Form, "any" if method == "stream" else method),
            arguments.pop("prompts"),
        )
        jobs = jobs_of(self._builder, prompts, form, streaming=method == "stream", **arguments)
        return Work(longest_first(jobs), lambda: None, jobs)

    @asynccontextmanager
    async def _running(
        self, method: str, arguments: dict[str, Any]
    ) -> AsyncIterator[tuple[Call, EngineThread]]:
        builder, call = self._builder, Call(asyncio.get_running_loop())
        thread = self._leader or self._engine_thread
        if isinstance(thread, Leader):
            if builder.intercepts():
                raise Unsupported("on several ranks, an intercept needs a plain call on every rank")
            thread.send(call, method, arguments)
        elif builder.coordinator.size > 1:
            raise Unsupported("on several ranks, make async calls inside model.lead(function)")
        else:
            prepare = partial(self._prepare, method, arguments)
            call.work = await asyncio.to_thread(builder.engine.fork_guard.call, prepare)
            thread.start(call)
        try:
            yield call, thread
        finally:
            if not call.ended:
                thread.cancel(call)
                await call.wait()

    async def _result(self, method: str, arguments: dict[str, Any]) -> Any:
        async with self._running(method, arguments) as (call, _):
            await call.wait()
        if call.error is not None:
            raise call.error
        return call.result

    async def _acomplete(
        self, form: Form, prompts: Any, max_new_tokens: int | None, options: dict[str, Any]
    ) -> list[Completion]:
        arguments = options | {"prompts": prompts, "max_new_tokens": max_new_tokens}
        finished: dict[int, Completion] = {}
        async with self._running(form, arguments) as (call, thread):
            jobs = _Jobs(call, thread)
            while not jobs.ended:
                for job in await jobs.changed():
                    if job.finish_reason:
                        finished[job.request.id] = job.completion()
        return [finished[index] for index in range(len(finished))]


class _Jobs:
    """Feeds a call's jobs their outputs, on the event loop."""

    def __init__(self, call: Call, thread: EngineThread) -> None:
        self._call, self._thread = call, thread
        self._begun = self.ended = False

    async def changed(self) -> list[Job]:
        outputs, self.ended = await self._call.take()
        if not outputs and self._call.error is not None and not self._begun:
            raise self._call.error
        jobs, changed = self._call.work.jobs, dict[Job, None]()
        if not self._begun:
            self._begun, changed = True, {job: None for job in jobs if job.finish_reason}
        for output in outputs:
            if not (job := jobs[output.id]).finish_reason:
                job.take(output)
                changed[job] = None
                if job.finish_reason and not output.finish_reason:  # a stop string
                    self._thread.abort(self._call, output.id)
        # An error does not count if it came while the engine ran on past a stop string.
        if self.ended and self._call.error and not all(job.finish_reason for job in jobs):
            raise self._call.error
        return list(changed)
