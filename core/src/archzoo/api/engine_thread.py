"""One thread that steps the engine for all async calls, and a queue of outputs for each call."""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any

from archzoo.api.work import Work
from archzoo.engine.engine import Engine
from archzoo.engine.request import Output
from archzoo.engine.sequence import Client
from archzoo.errors import EngineDead

_log = logging.getLogger(__name__)
_PAUSE_PER_STREAM, _LONGEST_PAUSE = 2e-4, 0.05
"""Seconds between two wake-ups of the streams. A woken stream holds the GIL for tens of
microseconds, so many of them at every fast step would starve the engine thread."""


class Call:
    """What the engine thread shares with the task that awaits a call."""

    work: Work[Any]
    """Set before there is any output."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """There is no loop on the ranks that follow the first."""
        self.loop, self.client = loop, Client()
        self.outputs: deque[Output] = deque(maxlen=None if loop else 0)
        self.changed = asyncio.Event()
        self.has_output = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.ended = False
        """Set last, once its pages are free."""

    async def take(self) -> tuple[list[Output], bool]:
        """Wait for a change. Gives the outputs since the last time, and whether the call ended."""
        await self.changed.wait()
        self.changed.clear()
        ended, outputs = self.ended, self.outputs
        return [outputs.popleft() for _ in range(len(outputs))], ended

    async def wait(self) -> None:
        while not self.ended:
            await self.take()


class EngineThread:
    """The thread runs only while there are calls, so an idle model can be dropped or forked.

    It wakes an event loop at most once a step, however many calls have outputs. Detokenizing is
    left to the tasks, which take several steps' outputs at once if they fall behind.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: dict[Client, Call] = {}
        """Those that the engine has. Only the thread touches this."""
        self._changed: list[Call] = []
        """Those to wake at once: they have their first output, or have ended."""
        self._streams: dict[Call, None] = {}
        """Those with later outputs, which wait until `_streams_due`."""
        self._streams_due = 0.0
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def start(self, call: Call) -> None:
        self._post(partial(self._add, call))

    def abort(self, call: Call, request_id: int) -> None:
        self._post(partial(self._abort, call, request_id))

    def cancel(self, call: Call) -> None:
        self._post(partial(self._end, call))

    def _post(self, command: Callable[[], None]) -> None:
        with self._lock:
            self._commands.put(command)
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._thread = threading.Thread(target=self._run, name="archzoo engine")
                self._thread.start()

    def _run(self) -> None:
        while self._calls or self._has_commands():
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            self._advance()

    def _has_commands(self) -> bool:
        """If not, the next command starts a new thread."""
        with self._lock:
            if self._commands.empty():
                self._thread = None
            return self._thread is not None

    def _advance(self) -> None:
        self._wake()
        if self._calls:
            self._step()
            self._wake()

    def _add(self, call: Call) -> None:
        self._calls[call.client] = call
        try:
            self._engine.add(call.work.requests, call.client)
        except BaseException as error:
            self._end(call, error)
        else:
            self._finish_if_done(call)

    def _abort(self, call: Call, request_id: int) -> None:
        self._engine.abort(request_id, call.client)
        self._finish_if_done(call)

    def _step(self) -> None:
        try:
            updates = self._engine.step_many(self._calls.keys())
        except EngineDead as error:
            self._end_all(error)
        except BaseException as error:
            # Nothing says whose fault it was. The others start again from their tokens.
            _log.error("a step failed with %s; ending the newest call", type(error).__name__)
            self._end(next(reversed(self._calls.values())), error)
        else:
            for client, outputs in updates:
                self._deliver(self._calls[client], outputs)

    def _deliver(self, call: Call, outputs: list[Output]) -> None:
        for output in outputs:
            if output.error is not None:
                self._end(call, output.error)
                return
        if call.work.jobs:
            call.outputs.extend(outputs)
            if call.has_output:
                self._streams[call] = None
            else:
                call.has_output = True
                self._changed.append(call)
        self._finish_if_done(call)

    def _finish_if_done(self, call: Call) -> None:
        if call.client.sequences or call.ended:
            return
        try:
            call.result = call.work.finish()
        except BaseException as error:
            call.error = error
        self._end(call, call.error)

    def _end(self, call: Call, error: BaseException | None = None) -> None:
        if call.ended:
            return
        self._calls.pop(call.client, None)
        self._streams.pop(call, None)
        try:
            self._release(call)
        except Exception as failure:
            error = error or failure
        call.error, call.ended = error, True
        self._changed.append(call)

    def _release(self, call: Call) -> None:
        self._engine.disconnect(call.client)

    def _end_all(self, error: BaseException) -> None:
        for call in list(self._calls.values()):
            self._end(call, error)

    def _wake(self) -> None:
        if self._streams and (now := time.monotonic()) >= self._streams_due:
            self._streams_due = now + min(_PAUSE_PER_STREAM * len(self._streams), _LONGEST_PAUSE)
            self._changed += self._streams
            self._streams = {}
        if not self._changed:
            return
        by_loop = defaultdict[asyncio.AbstractEventLoop, list[Call]](list)
        for call in self._changed:
            if call.loop is not None:
                by_loop[call.loop].append(call)
        self._changed = []
        for loop, calls in by_loop.items():
            try:
                loop.call_soon_threadsafe(_notify, calls)
            except RuntimeError:  # the loop is closed, so nobody waits
                for call in calls:
                    if not call.ended:
                        self.cancel(call)


def _notify(calls: Iterable[Call]) -> None:
    for call in calls:
        call.changed.set()
