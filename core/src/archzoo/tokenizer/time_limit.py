"""A limit on the time that a chat template takes. Jinja's sandbox has none."""

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
RENDERING_SECONDS = 5.0
"""Of the thread's own CPU time, so that a busy machine refuses nothing more."""
_CALLS_PER_CHECK = 1000


def within_time_limit(render: Callable[[], T]) -> T:
    """Raises `TimeoutError`.

    A thread cannot be interrupted from outside, so this counts Python calls: a sandboxed template
    makes one for every attribute, item and function that it uses.
    """
    deadline, calls = time.thread_time() + RENDERING_SECONDS, 0

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal calls
        calls += 1
        if not calls % _CALLS_PER_CHECK and time.thread_time() > deadline:
            raise TimeoutError(f"rendering took more than {RENDERING_SECONDS:g} seconds")

    before = sys.gettrace()
    try:
        sys.settrace(on_call)
        return render()
    finally:
        sys.settrace(before)
