"""Ties between experts or keys, which fp32 rounding may break either way and neither wrongly."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

import torch
from torch import Tensor

from archzoo import Model, testing
from archzoo.layers import Indexer

MARGIN = 1e-4
"""Between the ranks of the last expert, group or key chosen and the first left out."""
_TRIES = 6

T = TypeVar("T")
_Place = tuple[int, int]
"""Which use of a router or an indexer, and which of its rows."""


def can_tie(model: Model) -> bool:
    return bool(testing.routers(model) or testing.indexers(model))


def match_ties(
    model: Model, first: T, attempt: Callable[[], T], distance: Callable[[T], float]
) -> tuple[T, list[str]]:
    """What `attempt` gives with ties broken as the reference broke them, and a note if any was.

    `first` is what it gave before, and `distance` a sum of its errors. Nothing is forgiven: the
    result is held to the same bound, at every position.
    """
    if not can_tie(model):
        return first, []
    swaps: list[_Place] = []
    best, ties = _run(model, attempt, swaps)
    while len(swaps) < _TRIES:  # a swap changes what follows it, and so which ties there are
        least = distance(best)
        closest = sorted(ties.keys() - swaps, key=lambda at: (ties[at], at))
        exact = sum(ties[at] == 0 for at in closest)  # they may be many, and mostly fall alike
        for place in closest[exact : exact + _TRIES] + closest[: min(exact, _TRIES)]:
            other, its_ties = _run(model, attempt, [*swaps, place])
            if distance(other) < 0.99 * least:
                best, ties = other, its_ties
                swaps.append(place)
                break
        else:
            break
    if not swaps:
        return first, []
    rivals = "experts or keys" if testing.indexers(model) else "experts"
    return best, [f"{len(swaps)} ties between {rivals} were broken as in the reference"]


def competing(indexer: Indexer, scores: Tensor, counts: Tensor) -> Tensor:
    """Which of an indexer's scores decide anything."""
    counts = counts.masked_fill(counts <= indexer.top_k, 0)
    return torch.arange(scores.shape[-1], device=scores.device) < counts[:, None, None]


def _run(
    model: Model, attempt: Callable[[], T], swaps: Sequence[_Place]
) -> tuple[T, dict[_Place, float]]:
    ties: dict[_Place, float] = {}
    uses = count()

    def edit(logits: Tensor, top_k: int, ordered: bool = False) -> Tensor:
        """If `ordered`, the earlier of equal values wins."""
        use = next(uses)
        if top_k >= logits.shape[1]:
            return logits
        best = logits.sort(descending=True, stable=True) if ordered else logits.topk(top_k + 1)
        values, experts = (found[:, top_k - 1 : top_k + 1] for found in best)
        # No rounding makes zeros: they are a ReLU's, or those of experts that only fill a row.
        unused = (values == 0).all(1)
        gaps = (values[:, 0] - values[:, 1]).masked_fill(unused, torch.inf)
        if ordered:
            gaps = gaps / values[:, 0].abs().clamp(min=1)
        margins = gaps.tolist()
        ties.update({(use, row): gap for row, gap in enumerate(margins) if gap < MARGIN})
        for row in (row for at, row in swaps if at == use):
            last, first_out = experts[row]
            logits = logits.clone()
            logits[row, last] = values[row, 1]
            logits[row, first_out] = values[row, 0].nextafter(values[row, 0] + 1)
        return logits

    def edit_keys(indexer: Indexer, scores: Tensor, counts: Tensor) -> Tensor:
        ranked = scores.masked_fill(~competing(indexer, scores, counts), -torch.inf)
        return edit(ranked.flatten(0, 1), indexer.top_k, ordered=True).view_as(scores)

    with testing.edit_routing(model, edit), testing.edit_key_scores(model, edit_keys):
        return attempt(), ties
