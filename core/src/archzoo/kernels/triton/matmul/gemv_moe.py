"""One row's experts, for the kernels that multiply one row.

The gated product runs one choice in each grid column, and applies its weight. It signals only after
its wait, which lets the plain product read the routing before its own. That one sums the choices.
A choice of -1 has inputs and a weight of zero there, so it may read any expert.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.specs import Act, Routing


@triton.jit
def first_rows(expert_ids: tl.tensor, N: tl.constexpr, SUMMED: tl.constexpr) -> Any:
    """Where each choice's matrix begins in a stack."""
    starts = ()
    for j in tl.static_range(SUMMED):
        starts += (tl.maximum(tl.load(expert_ids + j, volatile=True), 0).to(tl.int64) * N,)
    return starts


@triton.jit
def mixed_biases(biases: tl.tensor, expert_weights: tl.tensor, starts: tl.tuple) -> tl.tensor:
    """The choices' biases, weighted and summed. `biases` points into the first expert's."""
    total = tl.zeros(biases.shape, tl.float32)
    for j in tl.static_range(len(starts)):
        share = tl.load(expert_weights + j, volatile=True)
        total += tl.load(biases + starts[j]).to(tl.float32) * share
    return total


def spread(rows: int, act: Act | None, routing: Routing | None) -> tuple[int, int, int]:
    """For a matrix of `rows`: its outputs, the grid's columns, and the products that are summed."""
    choices = 1 if routing is None else routing.ids.shape[1]
    return (rows // 2, choices, 1) if act is not None and act.gated else (rows, 1, choices)
