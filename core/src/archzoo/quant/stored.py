"""What a quantisation format reads: stored tensors and its config, with the checks of each."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import regex  # type: ignore[import-untyped]
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from archzoo.errors import BadCheckpoint, Unsupported, describe

M = TypeVar("M", bound=BaseModel)
FLOATS = "F16", "BF16", "F32"
_REFUSALS = "literal_error", "none_required", "value_error"
"""The pydantic errors that mean a well-formed value which no format here can read."""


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
        self._all, self.left = tensors, dict(tensors)

    def take(self, *names: str) -> LazyTensor | None:
        """The first of these that is there."""
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def share(self, name: str) -> LazyTensor | None:
        """As `take`, for a tensor that several weights claim."""
        self.drop(name)
        return self._all.get(name)

    def need(self, name: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
        tensor = self.take(name)
        if tensor is None:
            raise BadCheckpoint(f"the checkpoint lacks {name}, which its quantised weight needs")
        return checked(tensor, *dtypes, shape=shape)

    def drop(self, *names: str) -> None:
        for name in names:
            self.left.pop(name, None)


def checked(tensor: LazyTensor, *dtypes: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
    """The tensor, if it has one of these dtypes and this shape."""
    if dtypes and tensor.dtype_name not in dtypes:
        raise BadCheckpoint(
            f"{tensor.name} is {tensor.dtype_name}, but its format stores {' or '.join(dtypes)}"
        )
    if shape is not None and tensor.shape != shape:
        raise BadCheckpoint(
            f"{tensor.name} is {list(tensor.shape)}, but the quantisation config and the tensors "
            f"beside it call for {list(shape)}"
        )
    return tensor


def matrix_shape(tensor: LazyTensor) -> tuple[int, int]:
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise BadCheckpoint(f"{tensor.name} is {list(tensor.shape)}, but should be a matrix")
    return tensor.shape[0], tensor.shape[1]


def parsed(kind: type[M], raw: Any, what: str) -> M:
    """A quantisation config or another JSON object, validated. `what` names it in errors."""
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        if any(item["type"] in _REFUSALS for item in error.errors()):
            raise Unsupported(f"{what} is not supported: {describe(error)}") from None
        raise BadCheckpoint(f"{what} is malformed: {describe(error)}") from None


def matches(pattern: str, name: str) -> bool:
    """Whether a config's regex matches the start of a module's name, within a time limit."""
    try:
        return regex.match(pattern, name, timeout=1.0) is not None
    except (regex.error, RecursionError, OverflowError, TimeoutError) as error:
        raise BadCheckpoint(f"the config's pattern {pattern!r:.80} is unusable: {error}") from None
