"""Dummy steps at load, so that no later prompt length or batch size has to compile a kernel."""

from array import array

from archzoo.engine.request import Request
from archzoo.engine.runner import cuda_graphs
from archzoo.engine.runner.runner import Runner
from archzoo.engine.sampling import Sampling
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.batch import MAX_SEQUENCES

_GREEDY = Sampling()


def dummy(runner: Runner, length: int) -> Request:
    """A request of at most a page. It uses page 0 and slot 0, which none holds yet."""
    request = Request(array("i", [0] * length), _GREEDY, limit=length + 1)
    request.tables, request.state_out = [array("i", [0])] * runner.buffers.tables, 0
    return request


def warm_up(runner: Runner, max_rows: int, max_length: int) -> None:
    """A backend may change kernels only at powers of two, so those are the sizes to run."""

    def chunks(count: int, length: int) -> list[Chunk]:
        return [Chunk(dummy(runner, length), 0, length, True) for _ in range(count)]

    rows = 1
    while rows <= cuda_graphs.MAX_ROWS and rows // 2 < max(max_rows, 16):
        if rows <= MAX_SEQUENCES:
            runner.launch(Plan(chunks(rows, 1), []), capture=False).wait()
        length = min(rows, 16, max_length)
        prefills = chunks(min(rows // length, MAX_SEQUENCES), length)
        if rows >= 16:
            runner.launch(Plan([], prefills), capture=False).wait()
        rows *= 2
