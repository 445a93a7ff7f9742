"""Joining tensors that were saved in slices, one for each tensor-parallel rank."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from archzoo.errors import BadCheckpoint, Unsupported
from archzoo.loader.bindings import Alternatives, Binding
from archzoo.loader.names import settle_names
from archzoo.registry.reader import StoredTensor


def join(
    ranks: Sequence[Mapping[str, StoredTensor]], rules: Sequence[Alternatives]
) -> dict[str, StoredTensor]:
    """The files do not say along which axis a tensor was cut; the shape that it must have does."""
    if not rules:
        raise Unsupported("the checkpoint is split by rank; join it first with `archzoo convert`")
    bindings = {binding.name: binding for ways in rules for way in ways for binding in way}
    every = {name: tensor for rank in ranks for name, tensor in rank.items()}
    joined = {}
    for settled, tensor in settle_names(bindings.keys(), every).items():
        parts = [rank[tensor.name] for rank in ranks if tensor.name in rank]
        joined[tensor.name] = _joined(parts, bindings.get(settled))
    return joined


def _joined(parts: list[StoredTensor], binding: Binding | None) -> StoredTensor:
    first = parts[0]
    if all(part is first for part in parts):
        return first
    if len({(part.shape, part.dtype_name) for part in parts}) > 1:
        raise BadCheckpoint(f"the ranks hold {first.name} in different shapes or dtypes")
    whole = first.shape if binding is None else binding.shape()
    if whole == first.shape:
        return first._replace(fetch=partial(_concatenate, parts, len(parts), 0))
    axes = [
        axis
        for axis, pair in enumerate(zip(whole, first.shape, strict=False))
        if pair[0] != pair[1]
    ]
    if len(whole) != len(first.shape) or len(axes) != 1 or 0 in first.shape:
        return first  # matching reports its shape
    [axis] = axes
    # With fewer KV heads than ranks, neighbours hold the same head.
    copies, rest = divmod(len(parts) * first.shape[axis], whole[axis])
    if rest or len(parts) % copies:
        raise BadCheckpoint(
            f"{len(parts)} slices of {list(first.shape)} do not make {first.name}, which should "
            f"be {list(whole)}; the files of a rank may be missing"
        )
    assert binding is not None
    if binding.stored.flat or (len(binding.slots) > 1 and binding.stored.groups == 1):
        raise Unsupported(
            f"{first.name} packs several weights and is split by rank, so the order of its rows is "
            "unknown; merge the ranks with the tool that split them"
        )
    return first._replace(shape=whole, fetch=partial(_concatenate, parts, copies, axis))


def _concatenate(parts: list[StoredTensor], copies: int, axis: int) -> Tensor:
    slices = [part.read() for part in parts]
    if not all(torch.equal(x, slices[i - i % copies]) for i, x in enumerate(slices) if i % copies):
        raise BadCheckpoint(f"ranks that should hold the same {parts[0].name} hold different ones")
    return slices[0] if copies == len(parts) else torch.cat(slices[::copies], axis)
