"""CUDA graphs, captured the first time that each padded shape comes up."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archzoo.errors import warn
from archzoo.kernels.batch import MAX_SEQUENCES, Shape
from archzoo.kernels.specs import cdiv

_log = logging.getLogger(__name__)
BASE_ROWS = 1024
"""Steps of up to this many rows are graphs in a model of any size."""
MAX_PIECEWISE = 64
"""Users choose where steps are split, so only this many piecewise graphs are kept, by LRU."""


def max_rows(width: int, room: int) -> int:
    """The most rows in a graph: a power of two, within the `room` of the input buffers.

    Past it, kernels take longer to run than to launch. A row's work goes with the width squared.
    """
    rows = max(min((1 << 33) // width**2, room), BASE_ROWS)
    return 1 << (rows.bit_length() - 1)


def pad(shape: Shape) -> Shape:
    """The shape of the graph that will run this one."""
    rows = shape.rows
    if not shape.prefills:
        step = 16 if rows <= 64 else 32
        rows = 1 << (rows - 1).bit_length() if rows <= 16 else _round_up(rows, step)
        return shape._replace(rows=rows, sequences=rows)
    power = 1 << (rows - 1).bit_length()
    rows = max(16, power) if rows <= 64 else _round_up(rows, max(64, power // 16))
    sequences = next(size for size in (1, 16, 64, MAX_SEQUENCES) if size >= shape.sequences)
    return shape._replace(rows=rows, sequences=min(sequences, rows))


def _round_up(value: int, step: int) -> int:
    return cdiv(value, step) * step


Edit = Callable[[Any, Tensor], None]
"""Changes rows in place, at the split that has this label."""


class _Piece(NamedTuple):
    """A step's graph, or a part of it that ends in a split: a label, and the rows to edit."""

    graph: torch.cuda.CUDAGraph
    split: tuple[object, Tensor] | None = None


class Graphs:
    """All graphs share one memory pool, so a step must leave its results in outside buffers.

    A step is captured before it has ever run, which the warm-up at load makes safe. One that calls
    `split` becomes a piecewise graph, with host code between the pieces.
    """

    def __init__(self, device: torch.device) -> None:
        self.captured: dict[Hashable, tuple[_Piece, ...]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._enabled = True
        self._open: list[_Piece] = []
        """The pieces of the step that is being captured."""
        self._piecewise: OrderedDict[Hashable, None] = OrderedDict()
        self._split_rows: dict[torch.Size, Tensor] = {}

    @property
    def capturing(self) -> bool:
        return bool(self._open)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Steps keep their padding, but none is captured."""
        enabled, self._enabled = self._enabled, False
        try:
            yield
        finally:
            self._enabled = enabled

    def run(self, key: Hashable, step: Callable[[], None], edit: Edit | None = None) -> None:
        if self._enabled and key not in self.captured:
            try:
                self.captured[key] = self._capture(step)
                _log.debug("captured a CUDA graph for %s", key)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._enabled = False
                cause = str(error).partition("\n")[0]
                warn(
                    "this architecture cannot be captured as a CUDA graph, so it runs slower; "
                    f"does its forward() copy between host and device? ({cause})"
                )
        if (pieces := self.captured.get(key)) is None:
            step()
            return
        if len(pieces) > 1:
            self._keep_piecewise(key)
        for graph, split in pieces:
            graph.replay()
            if split is not None:
                assert edit is not None
                edit(*split)

    def split(self, label: object, rows: Tensor) -> Tensor:
        """While capturing, end a piece here. The next one gets `rows` as `run`'s edit left them."""
        if rows.shape not in self._split_rows:  # all splits share it, or each would pin its own
            self._split_rows[rows.shape] = torch.empty_like(rows)
        buffer = self._split_rows[rows.shape].copy_(rows)
        self._open[-1].graph.capture_end()
        self._open[-1] = self._open[-1]._replace(split=(label, buffer))
        self._begin_piece()
        return buffer.clone()

    def _keep_piecewise(self, key: Hashable) -> None:
        self._piecewise[key] = None
        self._piecewise.move_to_end(key)
        if len(self._piecewise) > MAX_PIECEWISE:
            del self.captured[self._piecewise.popitem(last=False)[0]]

    def _capture(self, step: Callable[[], None]) -> tuple[_Piece, ...]:
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # a thread cannot make its first one while capturing
            try:
                self._begin_piece()
                step()
                self._open[-1].graph.capture_end()
                return tuple(self._open)
            except BaseException:
                if self._open:
                    self._abandon(self._open[-1].graph)
                raise
            finally:
                self._open = []

    def _begin_piece(self) -> None:
        self._open.append(_Piece(graph := torch.cuda.CUDAGraph()))
        graph.capture_begin(self._pool, capture_error_mode="thread_local")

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
