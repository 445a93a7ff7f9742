"""Async calls on several ranks: before each step, the first rank sends its calls to the others.

A call travels as its method's name and its arguments in JSON. Every rank then prepares it as it
would a call of its own, so that all have the same requests.
"""

import json
import threading
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from pydantic import BaseModel

from archzoo.api.engine_thread import Call, EngineThread
from archzoo.api.prompts import is_vectors
from archzoo.api.work import Work
from archzoo.engine.engine import Engine
from archzoo.engine.sampling import Sampling
from archzoo.errors import BadRequest, EngineDead, Unsupported

T = TypeVar("T")
Prepare = Callable[[str, dict[str, Any]], Work[Any]]
_IDLE = 1.0
"""Seconds between barriers while there is no call, so that a lost rank is noticed."""


class Leader(EngineThread):
    """The engine thread of every rank, for as long as `model.lead` lasts."""

    def __init__(self, engine: Engine, prepare: Prepare) -> None:
        super().__init__(engine)
        self._coordinator, self._prepare = engine.coordinator, prepare
        self._messages: SimpleQueue[list[Any]] = SimpleQueue()
        self._by_number: dict[int, Call] = {}
        self._numbers: dict[Call, int] = {}
        self._count = count()
        self._ready = threading.Event()
        self._over = False
        self._failure: BaseException | None = None

    def run(self, function: Callable[[], T]) -> T | None:
        result = None
        if self._coordinator.rank:
            self._serve()
        else:
            thread = threading.Thread(target=self._serve, name="archzoo engine", daemon=True)
            thread.start()
            try:
                self._ready.wait()
                result = None if self._over else function()
            finally:
                self._messages.put(["stop", None])
                thread.join()
        if self._failure is not None:
            raise self._failure
        return result

    def send(self, call: Call, method: str, arguments: dict[str, Any]) -> None:
        """In place of `start`."""
        try:
            text = json.dumps(arguments, default=_as_json)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRequest(f"the arguments cannot be sent to the other ranks: {error}") from None
        with self._lock:
            if self._over:
                raise self._ending()
            self._register(number := next(self._count), call)
            self._messages.put(["start", number, method, text])

    def abort(self, call: Call, request_id: int) -> None:
        self._messages.put(["abort", self._numbers.get(call), request_id])

    def cancel(self, call: Call) -> None:
        self._messages.put(["cancel", self._numbers.get(call)])

    def _serve(self) -> None:
        try:
            with self._coordinator.call("lead"):
                self._ready.set()
                while self._obey(self._coordinator.share("the async calls", self._receive())):
                    self._advance()
                self._end_all(self._ending())
        except BaseException as error:
            self._failure = error
        with self._lock:
            self._over = True
        for call in list(self._numbers):
            call.error, call.ended = self._ending(), True
            self._changed.append(call)
        self._wake()
        self._ready.set()

    def _receive(self) -> list[list[Any]]:
        messages = []
        if not self._calls and not self._coordinator.rank:
            with suppress(Empty):
                messages.append(self._messages.get(timeout=_IDLE))
        return messages + [self._messages.get() for _ in range(self._messages.qsize())]

    def _obey(self, messages: list[list[Any]]) -> bool:
        """False once the first rank's function has returned."""
        for kind, number, *rest in messages:
            if kind == "stop":
                return False
            if kind == "start" and self._coordinator.rank:
                self._register(number, Call(None))
            if (call := self._by_number.get(number)) is None:
                continue  # it has ended meanwhile
            if kind == "start":
                self._start(call, *rest)
            elif kind == "abort":
                self._abort(call, *rest)
            else:
                self._end(call)
        return True

    def _start(self, call: Call, method: str, text: str) -> None:
        try:
            with self._coordinator.call(method):
                call.work = self._prepare(method, _arguments(text))
        except Exception as error:
            self._end(call, error)
        else:
            self._add(call)

    def _register(self, number: int, call: Call) -> None:
        self._by_number[number], self._numbers[call] = call, number

    def _release(self, call: Call) -> None:
        del self._by_number[self._numbers.pop(call)]
        super()._release(call)
        self._coordinator.exchange("the end of a call")  # at which the disconnect takes effect

    def _ending(self) -> EngineDead:
        return EngineDead(str(self._failure or "model.lead has returned"))


def _as_json(value: Any) -> Any:
    if isinstance(value, Sampling):
        return {name: getattr(value, name) for name in sorted(value.model_fields_set)}
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | range):
        return list(value)
    if hasattr(value, "tolist") and not is_vectors(value):
        return value.tolist()
    raise Unsupported(
        f"on several ranks an async call takes only what JSON can hold, not {value!r:.60}; "
        "make a plain call on every rank"
    )


def _arguments(text: str) -> dict[str, Any]:
    arguments: dict[str, Any] = json.loads(text)
    if isinstance(sampling := arguments.get("sampling"), dict):
        arguments["sampling"] = Sampling(**sampling)
    elif isinstance(sampling, list):
        arguments["sampling"] = [Sampling(**fields) for fields in sampling]
    return arguments
