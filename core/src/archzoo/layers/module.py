"""The base class of a plugin's own modules, and their weights."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from archzoo.errors import ArchzooError
from archzoo.kernels.specs import Packed, Weight
from archzoo.layers.stream import Stream


class Module(nn.Module):
    """A torch module from streams to a stream.

    The loader fills every parameter from the checkpoint, in the model's dtype. Buffers are the
    module's own constants: they move to the device and keep their dtype.
    """

    max_positions: int | None = None
    """Set by a module that cannot go past some position, such as a learned table."""

    keep_fp32: tuple[str, ...] = ()
    """The names of its own parameters that stay float32 in a 16-bit model."""

    integers: Mapping[str, range] = MappingProxyType({})
    """Its own parameters that are int64, such as a table of ids, with the values that may load."""

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Stream: ...


def integer_range(module: nn.Module, name: str) -> range | None:
    """The values that a module's own parameter may hold, if they are integers."""
    return module.integers.get(name) if isinstance(module, Module) else None


def random_integers(allowed: range, shape: Sequence[int], draws: torch.Generator) -> torch.Tensor:
    """Values may repeat, as they may in a checkpoint."""
    bounds = allowed.start, allowed.stop
    return torch.randint(*bounds, tuple(shape), generator=draws, device=draws.device)


def held_dtype(module: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a module's own parameter, in a model that computes in `dtype`."""
    if integer_range(module, name) is not None:
        return torch.int64
    return torch.float32 if name in getattr(module, "keep_fp32", ()) else dtype


def parameter(*shape: int) -> nn.Parameter:
    """A parameter with a shape and no memory, until the loader gives it some."""
    if not all(isinstance(size, int) and 0 < size < 2**31 for size in shape):
        raise ArchzooError(f"a weight cannot have the shape {list(shape)}")
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def own_weights(module: nn.Module) -> dict[str, Weight]:
    """A module's own parameters, with a packed weight in its parameter's place."""
    weight = vars(module).get("weight")
    packed: dict[str, Weight] = {"weight": weight} if isinstance(weight, Packed) else {}
    return packed | dict(module.named_parameters(recurse=False))


def set_weight(module: nn.Module, name: str, weight: Weight) -> None:
    """Replace a parameter or a packed weight with either."""
    if isinstance(weight, Packed):
        delattr(module, name)
    elif not isinstance(weight, nn.Parameter):
        weight = nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def has_memory(weight: Weight) -> bool:
    """In a loaded model, it has none if another PP stage holds it."""
    return not (weight.codes if isinstance(weight, Packed) else weight).is_meta


def held_bytes(model: nn.Module) -> int:
    """The memory of a loaded model's weights, packed or not."""
    weights = {id(w): w for module in model.modules() for w in own_weights(module).values()}
    return sum(weight.nbytes for weight in weights.values() if has_memory(weight))
