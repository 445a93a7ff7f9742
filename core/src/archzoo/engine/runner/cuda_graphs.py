"""CUDA graphs, captured the first time that each padded shape comes up."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch

from archzoo.errors import warn
from archzoo.kernels.batch import MAX_SEQUENCES, Shape
from archzoo.kernels.specs import cdiv

_log = logging.getLogger(__name__)
MAX_ROWS = 1024
"""Past this many rows the GPU is busy for longer than the host takes to launch its kernels."""


def pad(shape: Shape) -> Shape:
    """The shape of the graph that will run this one."""
    rows = shape.rows
    if not shape.prefills:
        step = 16 if rows <= 64 else 32
        rows = 1 << (rows - 1).bit_length() if rows <= 16 else _round_up(rows, step)
        return shape._replace(rows=rows, sequences=rows)
    rows = max(16, 1 << (rows - 1).bit_length()) if rows <= 64 else _round_up(rows, 64)
    sequences = next(size for size in (1, 16, 64, MAX_SEQUENCES) if size >= shape.sequences)
    return shape._replace(rows=rows, sequences=min(sequences, rows))


def _round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


class Graphs:
    """All graphs share one memory pool, so a step must leave its results in outside buffers.

    A step is captured before it has ever run, which the warm-up at load makes safe.
    """

    def __init__(self, device: torch.device) -> None:
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._capturing = True

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Steps keep their padding, but none is captured."""
        capturing, self._capturing = self._capturing, False
        try:
            yield
        finally:
            self._capturing = capturing

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        if self._capturing and key not in self.captured:
            try:
                self.captured[key] = self._capture(step)
                _log.debug("captured a CUDA graph for %s", key)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._capturing = False
                cause = str(error).partition("\n")[0]
                warn(
                    "this architecture cannot be captured as a CUDA graph, so it runs slower; "
                    f"does its forward() copy between host and device? ({cause})"
                )
        if key in self.captured:
            self.captured[key].replay()
        else:
            step()

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # a thread cannot make its first one while capturing
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            except BaseException:
                self._abandon(graph)
                raise
            graph.capture_end()
        return graph

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Once CUDA has refused a capture, torch's allocator and generator think it still runs."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            harmless = torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._stream.device)
            harmless.capture_end()
        self._pool = torch.cuda.graph_pool_handle()
