"""A call that has been checked, and is ready for the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from archzoo.api.generate import Job
from archzoo.engine.engine import Engine
from archzoo.engine.request import Request

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Work(Generic[T]):
    requests: Sequence[Request]
    finish: Callable[[], T]
    """Gives the result once the requests have ended. Every rank must call it at the same point."""
    jobs: Sequence[Job] = ()
    """If the call generates: what takes the outputs, by request id."""

    def run(self, engine: Engine) -> T:
        engine.run(self.requests)
        return self.finish()
