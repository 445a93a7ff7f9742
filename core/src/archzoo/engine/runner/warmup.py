"""Dummy steps at load, so that no later prompt length or batch size has to compile a kernel."""

from array import array

from archzoo.engine.request import Request
from archzoo.engine.runner import cuda_graphs
from archzoo.engine.runner.runner import Runner
from archzoo.engine.scheduler import Chunk, Plan
from archzoo.engine.sequence import Client, SequenceState
from archzoo.kernels.batch import MAX_SEQUENCES


def dummies(runner: Runner, count: int, length: int) -> list[SequenceState]:
    """Sequences of at most a page. They use page 0 and slot 0, which none holds yet."""
    request = Request(id=0, prompt=array("i", [0] * length), max_new_tokens=1)
    sequences = [SequenceState(request, Client()) for _ in range(count)]
    for seq in sequences:
        seq.tables, seq.state_out = [array("i", [0])] * runner.buffers.tables, 0
    return sequences


def warm_up_plans(runner: Runner, max_rows: int, max_length: int) -> list[Plan]:
    """A backend may change kernels only at powers of two, so those are the sizes to run."""

    def chunks(count: int, length: int) -> list[Chunk]:
        return [Chunk(seq, 0, length, True) for seq in dummies(runner, count, length)]

    plans, rows = [], 1
    while rows <= cuda_graphs.BASE_ROWS and rows // 2 < max(max_rows, 16):
        if rows <= MAX_SEQUENCES:
            plans.append(Plan(chunks(rows, 1), []))
        if rows >= 16:
            length = min(16, max_length)
            plans.append(Plan([], chunks(min(rows // length, MAX_SEQUENCES), length)))
        rows *= 2
    return plans
