"""Dummy steps at load, so that no later prompt length or batch size has to compile a kernel."""

from array import array

from archzoo.engine import graphs
from archzoo.engine.request import Request
from archzoo.engine.runner import Runner
from archzoo.engine.sampling import Sampling
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.kernels.batch import MAX_SEQUENCES


def rehearse(runner: Runner, max_rows: int, max_length: int) -> None:
    """A back end may change kernels only at powers of two, so those are the sizes to run.

    Every dummy sequence uses page 0, which no request holds yet.
    """

    def chunks(count: int, length: int) -> list[Chunk]:
        request = Request(array("i", [0] * length), Sampling(), limit=length + 1)
        request.pages.append(0)
        return [Chunk(request, 0, length, True)] * count

    rows = 1
    while rows <= graphs.MAX_ROWS and rows // 2 < max(max_rows, 16):
        if rows <= MAX_SEQUENCES:
            runner.launch(Plan(chunks(rows, 1), []), capture=False).wait()
        length = min(rows, 16, max_length)
        prefills = chunks(min(rows // length, MAX_SEQUENCES), length)
        if rows >= 16:
            runner.launch(Plan([], prefills), capture=False).wait()
        rows *= 2
