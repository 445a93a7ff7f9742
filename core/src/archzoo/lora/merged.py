"""Whether a model's weights already contain an adapter's update."""

from collections.abc import Iterator
from math import prod, sqrt

import torch
from torch import Tensor

from archzoo.distributed.coordinator import Coordinator
from archzoo.kernels.reference.elementwise import dense
from archzoo.kernels.specs import Weight
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear
from archzoo.layers.module import has_memory
from archzoo.lora.adapter import Adapter
from archzoo.lora.derived import Merge, held_rows, stored_factors

_MATRICES = 64
_MIN_MARGIN = 0.25
"""Training correlates an update with its base a little, and merging in 16 bits rounds it."""


def is_merged(adapter: Adapter, dora: bool, coordinator: Coordinator) -> bool | None:
    """None if the weights do not tell. All ranks must call it.

    The projection of the weights on the update, `<W, ΔW> / |ΔW|²`, is about 0 for the base and
    about 1 after a merge. The margin is four standard errors, for weights unrelated to the update.
    """
    smallest = sorted(_updates(adapter), key=lambda update: prod(update[0].shape))[:_MATRICES]
    own = [_terms(*update, dora) for update in smallest]
    every = [terms for rank in coordinator.exchange("is_merged", own) for terms in rank]
    every = [terms for terms in every if terms[1] > 0]
    if not every:
        return False  # so applying it twice does no harm
    total = [sum(column) for column in zip(*every, strict=True)]
    # A merge moves every matrix alike. A base that merely correlates with the update does not.
    most = sum(_fits(terms, 1) for terms in every) >= 0.9 * len(every)
    fits_base, fits_merged = _fits(total, 0), _fits(total, 1) and most
    return None if fits_base == fits_merged else fits_merged


def _terms(weight: Weight, left: Tensor, right: Tensor, dora: bool) -> list[float]:
    """`<W, ΔW>`, `|ΔW|²`, and the variance of the first."""
    base = dense(weight, torch.float32).float()
    left, right = left.to(base), right.to(base)
    if dora:  # a merge scales each row back to about the norm that it had
        own, added = base.square().sum(1), ((left @ (right @ right.T)) * left).sum(1)
        left = left * (own / (own + added)).nan_to_num().sqrt()[:, None]
    energy = ((left.T @ left) * (right @ right.T)).sum()
    terms = ((left.T @ base) * right).sum(), energy, energy * base.square().mean()
    return [term.item() for term in terms]


def _fits(terms: list[float], projection: int) -> bool:
    product, energy, variance = terms
    return abs(product / energy - projection) <= max(4 * sqrt(variance) / energy, _MIN_MARGIN)


def _updates(adapter: Adapter) -> Iterator[tuple[Weight, Tensor, Tensor]]:
    """Each adapted matrix of this rank, with two factors of its update."""
    for (module, name), lora in adapter.attributes.items():
        if name == "lora" and isinstance(module, Linear | Embedding) and has_memory(module.weight):
            left, right = stored_factors(module, lora)
            if len(left) == module.weight.shape[0] and (rows := held_rows(module)):
                yield module.weight[:rows], left[:rows], right
    for (module, name), steps in adapter.steps.items():
        if isinstance(step := steps[-1], Merge):
            weight, (down, up, _) = getattr(module, name), step.lora
            if down.ndim == 2:
                yield weight, up, down
            else:
                yield from ((weight[e], up[e], down[e]) for e in range(len(down)) if up[e].any())
