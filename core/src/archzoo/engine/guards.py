"""Keeping an engine safe under threads, Ctrl-C and fork."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from archzoo.errors import EngineDead

T = TypeVar("T")


def to_the_end(change: Callable[[], None]) -> None:
    """Ctrl-C waits for the end of a change that may run twice: half of it would be no model."""
    try:
        change()
    except KeyboardInterrupt:
        change()
        raise


class FairLock:
    """A reentrant lock that a thread which takes it in a loop cannot keep from the others.

    It takes a function rather than being a context manager: Ctrl-C can land between a Python
    `__enter__` and its `__exit__`, and would leave the lock held.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiters: set[object] = set()

    def call(self, action: Callable[[], T]) -> T:
        if self._waiters:
            time.sleep(1e-4)
        ticket = object()
        try:
            self._waiters.add(ticket)
            with self._lock:
                self._waiters.discard(ticket)
                return action()
        finally:
            self._waiters.discard(ticket)


class ForkGuard:
    """A forked child has the parent's locks and half-done steps, but none of its threads."""

    def __init__(self, forkable: bool) -> None:
        """CUDA and the connections between ranks do not survive a fork at any time."""
        self._forkable, self._pid = forkable, os.getpid()
        self.calls: set[object] = set()
        """A token for each call that is under way."""

    @property
    def usable(self) -> bool:
        """The child of an idle parent takes the model over."""
        if os.getpid() != self._pid and self._forkable and not self.calls:
            self._pid = os.getpid()
            torch.set_num_threads(1)  # the parent's OpenMP threads would be waited for in vain
        return os.getpid() == self._pid

    def check(self) -> None:
        if not self.usable:
            when = "during a call" if self._forkable else "with a model on a GPU or on ranks"
            raise EngineDead(
                f"this process was forked {when}, so it cannot use the model; "
                "load one here, or start processes with the 'spawn' method"
            )

    def call(self, action: Callable[[], T]) -> T:
        self.check()
        token = object()
        try:
            self.calls.add(token)
            return action()
        finally:
            self.calls.discard(token)
