"""A checkpoint's tensors, as a format sees them."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import regex  # type: ignore[import-untyped]
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from archzoo.errors import ArchzooError, describe

M = TypeVar("M", bound=BaseModel)
FLOATS = "F16", "BF16", "F32"


class LazyTensor(Protocol):
    """A tensor's header, and the way to its data."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype_name(self) -> str:
        """As safetensors spells it."""

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is an ordinary float."""

    def read(self, device: torch.device | None = None) -> Tensor: ...


class Unclaimed:
    """The tensors that no quantised weight has claimed yet."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.left = dict(tensors)

    def take(self, *names: str) -> LazyTensor | None:
        """The first of these that is there."""
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def need(self, name: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
        tensor = self.take(name)
        if tensor is None:
            raise ArchzooError(f"the checkpoint lacks {name}, which its quantised weight needs")
        return checked(tensor, *dtypes, shape=shape)

    def drop(self, *names: str) -> None:
        for name in names:
            self.left.pop(name, None)


def checked(tensor: LazyTensor, *dtypes: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
    if dtypes and tensor.dtype_name not in dtypes:
        raise ArchzooError(
            f"{tensor.name} is {tensor.dtype_name}, but its format stores {' or '.join(dtypes)}"
        )
    if shape is not None and tensor.shape != shape:
        raise ArchzooError(
            f"{tensor.name} is {list(tensor.shape)}, but the quantisation config and the tensors "
            f"beside it call for {list(shape)}"
        )
    return tensor


def matrix_shape(tensor: LazyTensor) -> tuple[int, int]:
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise ArchzooError(f"{tensor.name} is {list(tensor.shape)}, but should be a matrix")
    return tensor.shape[0], tensor.shape[1]


def parsed(kind: type[M], raw: Any, what: str) -> M:
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        raise ArchzooError(f"{what} is not supported: {describe(error)}") from None


def matches(pattern: str, name: str) -> bool:
    """Whether the start of a module's name matches. No pattern may take for ever."""
    try:
        return regex.match(pattern, name, timeout=1.0) is not None
    except (regex.error, RecursionError, OverflowError, TimeoutError) as error:
        raise ArchzooError(f"the config's pattern {pattern!r:.80} is unusable: {error}") from None
