"""Narrowing a stored tensor to the parts that this rank holds, before any of it is read."""

from functools import partial

import torch
from torch import Tensor

from archzoo.layers.linear import RowLinear
from archzoo.layers.parallel.partition import Shuffled
from archzoo.loader.bindings import Binding
from archzoo.loader.match import Match
from archzoo.quant.bits import Window
from archzoo.quant.matrix import Affine, Quantised
from archzoo.quant.slicing import part_of, shape_of, sorted_by_group
from archzoo.quant.stored import LazyTensor
from archzoo.registry.reader import StoredTensor


def own_parts(binding: Binding, tensor: LazyTensor, device: torch.device) -> list[Match]:
    """A `transform` may look at all of its tensor, so that one is read whole."""
    if binding.group is None:
        return [(binding, tensor)]
    if not binding.stored._as_is:
        whole = tensor
        tensor = StoredTensor(whole.name, whole.shape, "F32", lambda: binding.changed(whole.read()))
    tensor = _in_stored_order(binding, tensor, device)
    return [(piece.binding, _part(tensor, piece.window)) for piece in binding.pieces()]


def _in_stored_order(binding: Binding, tensor: LazyTensor, device: torch.device) -> LazyTensor:
    """With act-order, shard by whole quantisation groups, so that the weight stays packed.

    The projection then needs inputs from every rank, which costs an all-gather.
    """
    slot, layout = binding.slots[0], tensor.layout if isinstance(tensor, Affine) else None
    if not isinstance(tensor, Affine) or layout is None or layout.order is None:
        return tensor
    if not isinstance(slot.module, RowLinear) or slot.place is None or len(binding.slots) > 1:
        return tensor
    slot.module._partition = partition = Shuffled(slot.place.partition, layout.order.to(device))
    vars(slot.module)["_param_shards"] = {"weight": slot.place._replace(partition=partition)}
    return sorted_by_group(tensor)


def _part(tensor: LazyTensor, window: Window) -> LazyTensor:
    if isinstance(tensor, Quantised):
        return part_of(tensor, window)
    shape, fetch = shape_of(window), partial(_fetch, tensor, window)
    rows = getattr(getattr(tensor, "fetch", None), "rows", None)
    if rows is not None and shape[1:] == tensor.shape[1:]:
        fetch = rows(window[0])  # one run of bytes, which can be streamed to a GPU
    return StoredTensor(tensor.name, shape, tensor.dtype_name, fetch)


def _fetch(tensor: LazyTensor, window: Window) -> Tensor:
    """Files are mapped, so what lies outside the window is never touched."""
    return tensor.read()[window]
