"""Ties between experts or keys, which fp32 rounding may break either way and neither wrongly."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from archzoo import Model, testing
from archzoo.layers import Indexer
from archzoo_conformance import tolerance
from archzoo_conformance.scenarios import Scenario

MARGIN = 1e-4
"""Between the ranks of the last expert, group or key chosen and the first left out."""
_TRIES = 6

_Place = tuple[int, int]
"""Which use of a router or an indexer, and which of its rows."""


def match_ties(model: Model, scenario: Scenario, expected: Tensor) -> tuple[list[Tensor], int]:
    """The logits with ties broken as the reference broke them, and how many that changed.

    Nothing is forgiven: these logits are held to the same bound, at every position.
    """
    swaps: list[_Place] = []
    logits, ties = _run(model, scenario, swaps)
    for place in sorted(sorted(ties, key=ties.__getitem__)[:_TRIES]):
        other, _ = _run(model, scenario, [*swaps, place])
        if _distance(other, expected) < 0.99 * _distance(logits, expected):
            logits = other
            swaps.append(place)
    return logits, len(swaps)


def competing(indexer: Indexer, scores: Tensor, counts: Tensor) -> Tensor:
    """Which of an indexer's scores decide anything."""
    counts = counts.masked_fill(counts <= indexer.top_k, 0)
    return torch.arange(scores.shape[-1], device=scores.device) < counts[:, None, None]


def _run(
    model: Model, scenario: Scenario, swaps: Sequence[_Place]
) -> tuple[list[Tensor], dict[_Place, float]]:
    ties: dict[_Place, float] = {}
    uses = count()

    def edit(logits: Tensor, top_k: int, ordered: bool = False) -> Tensor:
        """If `ordered`, the earlier of equal values must win, so they are no tie."""
        use = next(uses)
        if top_k >= logits.shape[1]:
            return logits
        values, experts = (found[:, -2:] for found in logits.topk(top_k + 1))
        unused = (values == 0).all(1)  # experts that only fill a row, at weight 0
        gaps = (values[:, 0] - values[:, 1]).masked_fill(unused, torch.inf)
        if ordered:
            gaps = gaps.masked_fill(gaps == 0, torch.inf) / values[:, 0].abs().clamp(min=1)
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
        return scenario.run(model), ties


def _distance(logits: list[Tensor], expected: Tensor) -> float:
    return tolerance.largest_errors(torch.cat(logits), expected).sum().item()
