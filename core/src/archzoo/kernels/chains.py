"""Recurrent state in a verify step, where each row starts from the state of the row before it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from archzoo.kernels.batch import Batch


def by_link(launch: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Run a kernel of recurrent state, which needs to know nothing of chains.

    It runs once for each place in a chain. The other rows then have no slots, and their output is
    dropped. The torch call between two launches also keeps the second from reading its state early
    under dependent launch.
    """
    if not batch.shape.state_links:
        return launch(batch)
    (_, first), *later = batch.once(by_link, partial(_passes, batch))
    out = launch(first).clone()
    for rows, own in later:
        torch.where(rows, launch(own), out, out=out)
    return out


def _passes(batch: Batch) -> list[tuple[Tensor, Batch]]:
    """For each link: a mask of its rows, and the batch in which only they have slots."""
    at, count = batch.device, batch.shape.state_links + 1
    links = torch.arange(count, dtype=at.links.dtype, device=at.links.device)
    own = at.links == links[:, None]
    # Rows of 16 bytes, so that no kernel is compiled anew for an alignment.
    slots = at.links.new_empty(2, count, len(at.links) + -len(at.links) % 4)[..., : len(at.links)]
    slots.copy_(torch.where(own, torch.stack([at.states_in, at.states_out])[:, None], -1))
    return [
        (rows[:, None], replace(batch, device=replace(at, states_in=source, states_out=target)))
        for rows, source, target in zip(own, *slots, strict=True)
    ]
