"""Running the kernel of a layer with memory as CUDA graphs and the prefix cache do, on any device.

Each call gets padding rows. A `Recurrent`'s also gets a padding sequence, and pools in which every
other state moves to a new slot. Whatever the kernel must not read holds NaN.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archzoo.layers import Indexer, Paged, PagedOp, Recurrent, StateBatch
from archzoo_conformance import tolerance
from archzoo_conformance.errors import Mismatch

_PADDING_ROWS = 3
_FP32_GAP, _HALF_GAP = 2e-5, 4.0
"""Between two results that are each within the check's bound; the second times an epsilon."""


@contextmanager
def padded(with_kernels: Mapping[str, nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, layer in with_kernels.items():
            if isinstance(layer, Recurrent):
                streams: list[int] = []
                note = partial(_note_streams, streams)
                stack.enter_context(layer.register_forward_pre_hook(note))
                run = partial(_run, name, layer.kernel, streams, count())
                if layer.deterministic_kernel:
                    run = partial(_also_deterministic, name, layer.kernel, streams, run)
                stack.enter_context(patch.object(layer, "kernel", run))
            elif isinstance(layer, PagedOp | Indexer):
                stack.enter_context(patch.object(layer, "kernel", partial(_read, layer.kernel)))
        yield


def _read(kernel: Callable[..., Tensor | None], *args: Tensor | Paged) -> Tensor | None:
    """Call a kernel that reads the paged cache."""
    longer = [_with_padding(x) for x in args]
    y = kernel(*longer)
    for x, own in zip(args, longer, strict=True):
        if isinstance(x, Tensor) and isinstance(own, Tensor):
            x.copy_(own[: len(x)])
    return y[:-_PADDING_ROWS] if isinstance(y, Tensor) else y


def _with_padding(x: Tensor | Paged) -> Tensor | Paged:
    if isinstance(x, Tensor):
        return torch.cat([x, _poisoned(x, _PADDING_ROWS)])
    starts = torch.cat([x.page_starts, (x.page_starts[-1:] + 1).expand(_PADDING_ROWS)])
    return x._replace(page_starts=starts, lengths=F.pad(x.lengths, (0, _PADDING_ROWS)))


def _note_streams(streams: list[int], layer: nn.Module, args: tuple[Any, ...]) -> None:
    streams[:] = [len(args)]


def _run(
    name: str, kernel: Callable[..., Tensor], streams: list[int], calls: Iterator[int], *args: Any
) -> Tensor:
    batch: StateBatch = args[-1]
    inputs, pools = args[: streams[0]], args[streams[0] : -1]
    each = torch.arange(len(batch.states_in), dtype=torch.int32, device=batch.states_in.device)
    # The kernel sees its pools from their second slot on, so a write to slot -1 stays inside them.
    sources = 1 + 2 * each
    targets = sources + (each + next(calls)) % 2
    reads, writes = batch.states_in >= 0, batch.states_out >= 0
    memory = [_poisoned(pool, 2 * len(each) + 3) for pool in pools]
    for held, pool in zip(memory, pools, strict=True):
        held[1:][sources[reads]] = pool[batch.states_in[reads]]
    before = [held.clone() for held in memory]
    moved = batch._replace(
        row_starts=torch.cat([batch.row_starts, batch.row_starts[-1:]]),
        states_in=F.pad(sources.where(reads, -1), (0, 1), value=-1),
        states_out=F.pad(targets.where(writes, -1), (0, 1), value=-1),
    )
    rows = [torch.cat([x, _poisoned(x, _PADDING_ROWS)]) for x in inputs]
    y = kernel(*rows, *(held[1:] for held in memory), moved)
    if not isinstance(y, Tensor):
        return y  # which the layer refuses
    for old, held, pool in zip(before, memory, pools, strict=True):
        pool[batch.states_out[writes]] = old[1:][targets[writes]] = held[1:][targets[writes]]
        if not torch.allclose(old, held, rtol=0, atol=0, equal_nan=True):
            raise Mismatch(f"the kernel of {name} writes to a slot that is not in states_out")
    for x, own in zip(inputs, rows, strict=True):
        x.copy_(own[: len(x)])  # so that a change to an input shows in the logits
    return y[:-_PADDING_ROWS]


def _also_deterministic(
    name: str,
    kernel: Callable[..., Tensor],
    streams: list[int],
    run: Callable[..., Tensor],
    *args: Any,
) -> Tensor:
    """In deterministic mode, a step's last prefill must have the bits of decoding it alone."""
    batch: StateBatch = args[-1]._replace(deterministic=True)
    inputs, pools = args[: streams[0]], args[streams[0] : -1]
    together, alone = ([pool.clone() for pool in pools] for _ in range(2))
    expected = run(*args)
    if not batch.prefills:
        return expected
    whole, rows = kernel(*inputs, *together, batch), []
    (start, end), slot, one = batch.row_starts[-2:].tolist(), batch.states_out[-1:], batch.decoding
    for row in range(start, end):
        source = batch.states_in[-1:] if row == start else slot
        indices = one.new_tensor([0, 1]), source.clone(), slot.clone(), one.new_ones(1)
        own = [x[row : row + 1].clone() for x in inputs]
        rows.append(kernel(*own, *alone, StateBatch(*indices, True, False, True)))
    same = [torch.equal(a[slot], b[slot]) for a, b in zip(together, alone, strict=True)]
    if not all(same) or not torch.equal(torch.cat(rows), whole[start:end]):
        raise Mismatch(f"{name} has deterministic_kernel, but its bits depend on the chunks")
    bound = (
        max(_FP32_GAP, _HALF_GAP * torch.finfo(whole.dtype).eps) if whole.is_floating_point() else 0
    )
    if tolerance.relative_errors(whole, expected).max() > bound:
        raise Mismatch(f"the kernel of {name} computes something else in deterministic mode")
    return expected


def _poisoned(pool: Tensor, slots: int) -> Tensor:
    return pool.new_full((slots, *pool.shape[1:]), torch.nan if pool.is_floating_point() else 1)
