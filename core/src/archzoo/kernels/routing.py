"""Routing by sigmoid scores within the best groups of experts, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.kernels.specs import Routing

LEAST_TOTAL = 1e-20
"""Added to the sum of a row's weights, which can round to zero."""


class Groups(NamedTuple):
    """Experts rank by `sigmoid(logit) + bias`, and a group by the sum of its best two.

    The best `top_k` experts of the best `top_groups` groups are chosen. Their weights are the bare
    sigmoids, rescaled to sum to one if asked, times `scale`. `bias` is fp32 [experts].
    """

    bias: Tensor
    top_k: int
    groups: int
    top_groups: int
    normalize: bool
    scale: float


def route(logits: Tensor, spec: Groups) -> Routing:
    scores = logits.sigmoid()
    ids = eligible(scores + spec.bias, spec).topk(spec.top_k).indices
    weights = scores.gather(1, ids)
    if spec.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + LEAST_TOTAL)
    return Routing(ids.int(), weights * spec.scale)


def group_ranks(ranks: Tensor, spec: Groups) -> Tensor:
    """[rows, groups], from the experts' ranks."""
    best = ranks.view(len(ranks), spec.groups, -1).topk(2).values
    return best[..., 0] + best[..., 1]


def eligible(ranks: Tensor, spec: Groups) -> Tensor:
    """The experts' ranks, with -inf outside the best groups."""
    if spec.top_groups == spec.groups:
        return ranks
    losers = group_ranks(ranks, spec).topk(spec.groups - spec.top_groups, largest=False).indices
    grouped = ranks.view(len(ranks), spec.groups, -1)
    return grouped.scatter(
        1, losers[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
    ).flatten(1)
