"""Tensor parallelism, applied from outside to a model that has no memory yet.

A layer takes part through two methods. `_uneven(ranks)` says what it has that so many ranks cannot
share, if anything, and `_shard(split)` cuts its parameters. A layer without them stays whole.
"""

from torch import nn

from archzoo.distributed.group import Group
from archzoo.errors import ArchzooError, some
from archzoo.layers.parallel.partition import Split
from archzoo.quant.quantiser import Quantiser

_MOST_RANKS = 128
"""The largest split that a refusal suggests."""
_LEAST_GROUP = 32
"""A stored group of scales that ranks cut through becomes several, of at least this many inputs."""


def shard(
    model: nn.Module, group: Group, *, quantiser: Quantiser | None = None, quantised: bool = False
) -> None:
    """Leave this rank its share. `quantised` says that the checkpoint is."""
    if group.size == 1:
        return
    check_split(model, group.size)
    granule = (quantiser and quantiser.group) or (_LEAST_GROUP if quantised else 1)
    split = Split(group, granule)
    for module in list(model.modules()):  # each before its children
        if module not in split.settled and (method := getattr(module, "_shard", None)):
            method(split)


def check_split(model: nn.Module, ranks: int) -> None:
    """Refuse a number of ranks that the model's sizes forbid."""
    rules = [rule for module in model.modules() if (rule := getattr(module, "_uneven", None))]
    if reasons := dict.fromkeys(reason for rule in rules if (reason := rule(ranks))):
        sizes = range(1, _MOST_RANKS + 1)
        fitting = [size for size in sizes if not any(rule(size) for rule in rules)]
        raise ArchzooError(
            f"tensor_parallel={ranks} cannot share out this model's {' or its '.join(reasons)}; "
            f"the splits that work are {some(fitting, _MOST_RANKS)}"
        )
