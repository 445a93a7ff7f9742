"""What surrounds each of the model's plain calls."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from archzoo.api.async_calls import AsyncCalls

Method = TypeVar("Method", bound=Callable[..., Any])


def on_every_rank(method: Method) -> Method:
    """Every rank must make the call, and an error on one is raised on all."""

    @wraps(method)
    def call(self: AsyncCalls, /, *arguments: Any, **options: Any) -> Any:
        engine = self._builder.engine

        def together() -> Any:
            with engine.coordinator.call(method.__name__):
                self._catch_up()
                return method(self, *arguments, **options)

        return engine.fork_guard.call(together)

    return cast(Method, call)
