"""Routing by sigmoid scores within the best groups of experts, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from archzoo.kernels.specs import Groups, Routing

LEAST_TOTAL = 1e-20
"""Added to the sum of a row's weights, which can round to zero."""


def route(
    logits: Tensor, spec: Groups, edit: Callable[[Tensor, int], Tensor] = lambda ranks, _: ranks
) -> Routing:
    """`edit` gets the ranks before each choice, and how many will be chosen, to break ties."""
    scores = logits.sigmoid()
    ranks = scores + spec.bias
    if spec.top_groups < spec.groups:
        grouped = ranks.view(len(ranks), spec.groups, -1)
        first, second = grouped.topk(2).values.unbind(-1)
        best = edit(first + second, spec.top_groups).topk(spec.top_groups).indices
        barred = torch.ones_like(first, dtype=torch.bool).scatter_(1, best, False)
        ranks = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
    ids = edit(ranks, spec.top_k).topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    if spec.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_TOTAL)
    return Routing(ids.int(), weights * spec.scale)
