"""Grouped top-k routing over sigmoid scores, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from archzoo.kernels.specs import Groups, Routing

NORM_EPS = 1e-20
"""Added to the sum of a row's weights, which can round to zero."""


def route(
    logits: Tensor, spec: Groups, edit: Callable[[Tensor, int], Tensor] = lambda biased, _: biased
) -> Routing:
    """`edit` gets the scores before each top-k, and that k, so that it can break ties."""
    scores = logits.sigmoid()
    biased = scores + spec.bias
    if spec.top_groups < spec.groups:
        grouped = biased.view(len(biased), spec.groups, -1)
        first, second = grouped.topk(2).values.unbind(-1)
        best = edit(first + second, spec.top_groups).topk(spec.top_groups).indices
        excluded = torch.ones_like(first, dtype=torch.bool).scatter_(1, best, False)
        biased = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
    ids = edit(biased, spec.top_k).topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    if spec.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + NORM_EPS)
    return Routing(ids.int(), weights * spec.scale)
