"""MoE for one token, inside the GEMV kernels.

The gate_up launch runs one chosen expert in each grid column, and applies its routing weight. It
triggers the next launch only after its own wait, so the down launch may read the routing before it
waits. That launch sums the experts. An expert id of -1 has zero inputs and a zero weight there, so
it may read any expert.
"""

from typing import Any

import triton
import triton.language as tl

from archzoo.kernels.specs import Act, Routing


@triton.jit
def expert_offsets(expert_ids: tl.tensor, N: tl.constexpr, SUMMED_EXPERTS: tl.constexpr) -> Any:
    """The first row of each chosen expert in the stacked weight."""
    starts = ()
    for j in tl.static_range(SUMMED_EXPERTS):
        starts += (tl.maximum(tl.load(expert_ids + j, volatile=True), 0).to(tl.int64) * N,)
    return starts


@triton.jit
def weighted_biases(biases: tl.tensor, expert_weights: tl.tensor, starts: tl.tuple) -> tl.tensor:
    """The chosen experts' biases, weighted and summed. `biases` points into expert 0's."""
    total = tl.zeros(biases.shape, tl.float32)
    for j in tl.static_range(len(starts)):
        weight = tl.load(expert_weights + j, volatile=True)
        total += tl.load(biases + starts[j]).to(tl.float32) * weight
    return total


def moe_grid(rows: int, act: Act | None, routing: Routing | None) -> tuple[int, int, int]:
    """For a weight of `rows`: its outputs, the grid's columns, and the experts that are summed."""
    choices = 1 if routing is None else routing.ids.shape[1]
    if act is None:
        return rows, 1, choices
    return rows // 2 if act.gated else rows, choices, 1
