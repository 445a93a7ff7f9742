"""Ties between experts or keys, which fp32 rounding may break either way and neither wrongly."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from archzoo import Model, testing
from archzoo.layers import Indexer
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.scenarios import Tokens
from archzoo_conformance.tolerance import BANNED

MARGIN = 1e-4
"""Between the ranks of the last expert, group or key chosen and the first left out."""
_TRIES = 6
_EXACT_TRIES = 32
"""Equal scores of keys may be many, and nothing tells which of them differ in the reference."""

Run = TypeVar("Run", bound=tuple[Sequence[Tokens], Any])
"""Some sequences, and what a model gave for them."""
_Place = tuple[int, int]
"""Which use of a router or an indexer, and which of its rows."""


def can_tie(model: Model) -> bool:
    return bool(testing.routers(model) or testing.indexers(model))


def match_ties(
    model: Model,
    oracle: Oracle,
    first: Run,
    attempt: Callable[[], Run],
    distance: Callable[[Run], float],
) -> tuple[Run, list[str]]:
    """What `attempt` gives with ties broken as the reference broke them, and a note if any was.

    `first` is what it gave before, and `distance` a sum of its errors, or 0 if it is right. Nothing
    is forgiven: the result is held to the same bound, at every position.
    """
    if not can_tie(model):
        return first, []

    @cache
    def ties_in_reference(tokens: Tokens) -> bool:
        seen = _NearTies({indexer.top_k for indexer in testing.indexers(model)})
        with seen:
            oracle.once(tokens)
        return seen.any

    swaps: list[_Place] = []
    best, near, equal = _run(model, attempt, swaps)
    # A swap changes what follows it, and so which ties there are.
    while len(swaps) < _TRIES and (least := distance(best)) > 0:
        places = sorted(near.keys() - swaps, key=lambda at: (near[at], at))[:_TRIES]
        # Scores are also equal if the plugin wrongly rounds or clips them.
        if equal and any(map(ties_in_reference, best[0])):
            places += sorted(equal - set(swaps))[:_EXACT_TRIES]
        for place in places:
            other, its_near, its_equal = _run(model, attempt, [*swaps, place])
            if distance(other) < 0.99 * least:
                best, near, equal = other, its_near, its_equal
                swaps.append(place)
                break
        else:
            break
    if not swaps:
        return first, []
    rivals = "experts or keys" if testing.indexers(model) else "experts"
    return best, [f"{len(swaps)} ties between {rivals} were broken as in the reference"]


class _NearTies(TorchFunctionMode):
    """Whether any ranking has a tie where a choice of `top_k` ends, that order does not settle."""

    def __init__(self, top_ks: Collection[int]) -> None:
        super().__init__()
        self._top_ks, self.any = top_ks, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("topk", "sort", "argsort") and args and args[0].ndim:
            scores = args[0].float().sort(descending=True).values
            for top_k in (k for k in self._top_ks if k < scores.shape[-1]):
                last = scores[..., top_k - 1, None]
                close = (_relative_gaps(last, scores).abs() < MARGIN) & (last > BANNED)
                rivals = close & (scores != last if kwargs.get("stable") else scores != 0)
                self.any |= bool((close[..., top_k] & rivals.any(-1)).any())
        return func(*args, **kwargs)


def _relative_gaps(last: Tensor, others: Tensor) -> Tensor:
    return (last - others) / last.abs().clamp(min=1)


def competing(indexer: Indexer, scores: Tensor, counts: Tensor) -> Tensor:
    """Which of an indexer's scores decide anything."""
    counts = counts.masked_fill(counts <= indexer.top_k, 0)
    return torch.arange(scores.shape[-1], device=scores.device) < counts[:, None, None]


def _run(
    model: Model, attempt: Callable[[], Run], swaps: Sequence[_Place]
) -> tuple[Run, dict[_Place, float], set[_Place]]:
    """Also the near ties, with their gaps, and where two keys have the very same score."""
    near: dict[_Place, float] = {}
    equal: set[_Place] = set()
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
        gaps = _relative_gaps(*values.T) if ordered else values[:, 0] - values[:, 1]
        for row, gap in enumerate(gaps.masked_fill(unused, torch.inf).tolist()):
            if ordered and gap == 0:
                equal.add((use, row))
            elif gap < MARGIN:
                near[use, row] = gap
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
        return attempt(), near, equal
