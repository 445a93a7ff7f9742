"""Device functions that read `StateBatch.indices`, and the pools of recurrent state."""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def load_sequence(indices: tl.tuple, sequence: tl.tensor) -> Any:
    """Its first row, the row after its last, and the slots that it reads and writes, as int64."""
    start, end = tl.load(indices.row_starts + sequence), tl.load(indices.row_starts + sequence + 1)
    source, target = tl.load(indices.states_in + sequence), tl.load(indices.states_out + sequence)
    return start.to(tl.int64), end.to(tl.int64), source.to(tl.int64), target.to(tl.int64)


@triton.jit
def is_decoding(indices: tl.tuple, sequence: tl.tensor) -> tl.tensor:
    """Those that decode come first, with one row each, so this takes a row's number too."""
    return sequence < tl.load(indices.decoding)


@triton.jit
def load_decode(indices: tl.tuple, sequence: tl.tensor, DETERMINISTIC: tl.constexpr) -> Any:
    """Whether a decode kernel takes this sequence, and then the results of `load_sequence`.

    In deterministic mode it takes prefills too, row by row, so that chunks cannot change a bit.
    """
    start, end, source, target = load_sequence(indices, sequence)
    if DETERMINISTIC:
        live = start < end
    else:  # so that a loop over the rows compiles to none
        live, start = is_decoding(indices, sequence), sequence.to(tl.int64)
        end = start + 1
    return live, start, end, source, target


@triton.jit
def load_state(at: tl.tensor, source: tl.tensor, SLOT: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    """`at` points into slot 0 of a pool whose slots hold `SLOT` values. Slot -1 gives zeros."""
    return tl.load(at + source * SLOT, mask=mask & (source >= 0), other=0.0)


@triton.jit
def store_state(
    at: tl.tensor, target: tl.tensor, SLOT: tl.constexpr, state: tl.tensor, mask: tl.tensor
) -> None:
    """Slot -1 takes nothing. The target may be the source, so all threads first end their loads."""
    tl.debug_barrier()
    tl.store(at + target * SLOT, state, mask=mask & (target >= 0))
