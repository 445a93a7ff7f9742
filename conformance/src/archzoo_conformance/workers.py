"""Running parts of one architecture's check in forked processes, which inherit its checkpoints."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from signal import SIG_DFL, SIGINT, signal

import torch

from archzoo_conformance.results import Result

Part = Callable[[], Iterable[Result]]
"""Some cases that share a model. It depends on no other part having run."""

_inherited: list[Part] = []


def pool(jobs: int, start: Callable[[], object] = tuple) -> ProcessPoolExecutor:
    """Each process calls `start`, and dies on an interrupt."""
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _start, (start,))


@contextmanager
def started(parts: Sequence[Part], jobs: int) -> Iterator[list[Future[list[Result]]]]:
    """The parts begin in their order. Leaving waits for those that have begun."""
    executor = pool(max(1, min(jobs, len(parts))), lambda: _inherited.extend(parts))
    try:
        yield [executor.submit(_run, index) for index in range(len(parts))]
    finally:
        executor.shutdown(cancel_futures=True)


def _start(start: Callable[[], object]) -> None:
    signal(SIGINT, SIG_DFL)
    # After a fork torch rebuilds its thread pool, and fails if transformers' threads race to that.
    torch.set_num_threads(1)
    start()


def _run(index: int) -> list[Result]:
    return list(_inherited[index]())
