"""Applying TP to a model whose weights are not allocated yet.

A layer takes part through two methods. `_uneven(ranks)` names what that many ranks cannot split, if
anything, and `_shard(sharder)` shards its parameters. A layer without them is replicated.
"""

from torch import nn

from archzoo.distributed.group import Group
from archzoo.errors import BadRequest, some
from archzoo.layers.parallel.partition import Sharder
from archzoo.quant.quantiser import Quantiser

_MAX_TP_SIZE = 128
"""The largest TP size that an error suggests."""
_MIN_QUANT_GROUP = 32
"""A quantisation group that spans ranks is split into groups of at least this many inputs."""


def shard(
    model: nn.Module, group: Group, *, quantiser: Quantiser | None = None, quantised: bool = False
) -> None:
    """Replace the parameters by this rank's shards. `quantised` says that the checkpoint is."""
    if group.size == 1:
        return
    check_tp_size(model, group.size)
    quant_group = (quantiser and quantiser.group) or (_MIN_QUANT_GROUP if quantised else 1)
    sharder = Sharder(group, quant_group)
    for module in list(model.modules()):  # each before its children
        if module not in sharder.done and (method := getattr(module, "_shard", None)):
            method(sharder)


def check_tp_size(model: nn.Module, ranks: int) -> None:
    """Refuse a TP size that the model's sizes do not allow."""
    rules = [rule for module in model.modules() if (rule := getattr(module, "_uneven", None))]
    if reasons := dict.fromkeys(reason for rule in rules if (reason := rule(ranks))):
        sizes = range(1, _MAX_TP_SIZE + 1)
        fitting = [size for size in sizes if not any(rule(size) for rule in rules)]
        raise BadRequest(
            f"tensor_parallel={ranks} cannot split this model's {' or its '.join(reasons)}; "
            f"the splits that work are {some(fitting, _MAX_TP_SIZE)}"
        )
