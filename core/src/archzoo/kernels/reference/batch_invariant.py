"""Batch invariance for plain torch on a CPU: a row's result is bitwise the same in any batch.

BLAS picks its kernel by the number of rows, and vectorised functions treat an array's tail
differently from its body. So such calls are split into chunks of one fixed shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference import attention
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.reference.elementwise import activate, dense, normalize
from archzoo.kernels.specs import Act, AttentionSpec, LayerCache, Norm, QKPrep, Weight

_TILE = 16
"""Rows in each matmul."""
_CHUNK = 2048
"""Elements in each call of a function: whole vectors, and too few to share between threads."""
_UPCAST_ROWS = 4096
"""Rows of a 16-bit weight that are upcast at once."""
_FUNCTIONS = {
    *("sigmoid", "silu", "gelu", "elu", "selu", "mish", "softplus", "log_sigmoid", "tanh", "erf"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "rsqrt", "pow", "__pow__"),
    *("__rpow__", "sinh", "cosh", "erfc", "atan", "log10"),
}
_REDUCTIONS = {"sum", "mean", "var", "std", "norm", "logsumexp"}


class WideBackend(TorchBackend):
    """A matmul whose result is wanted in fp32 runs in fp32, even in a 16-bit model."""

    def in_proj(
        self,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None = None,
        norm: Norm | None = None,
        act: Act | None = None,
        fp32: bool = False,
    ) -> Tensor:
        if not fp32 or x.dtype == torch.float32:
            return super().in_proj(x, weight, bias, norm, act, fp32)
        wide = (x if norm is None else normalize(x, norm)).float()
        blocks = (
            weight[row : row + _UPCAST_ROWS] for row in range(0, weight.shape[0], _UPCAST_ROWS)
        )
        y = torch.cat([F.linear(wide, dense(block, x.dtype).float()) for block in blocks], -1)
        y = y if bias is None else y + bias
        return y if act is None else activate(y, act)


class BatchInvariantBackend(WideBackend):
    """The forward pass must run inside `FixedShapes`, which covers a plugin's torch code too."""

    deterministic = True

    def fuses(self, rows: int) -> bool:
        return False

    def attention(
        self, qkv: Tensor, prep: QKPrep, spec: AttentionSpec, cache: LayerCache, batch: Batch
    ) -> Tensor:
        q = attention.prepare_and_store(qkv, prep, spec, cache, batch)
        return attention.attend_by_row(q, spec, cache, batch)


class FixedShapes(TorchFunctionMode):
    """Reroutes `F.linear`, functions that are not exactly rounded, and sums along the last axis."""

    def __init__(self) -> None:
        super().__init__()
        self._tiles: dict[object, int] = {}

    def __torch_function__(
        self,
        func: Any,
        types: Sequence[Any],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for kind in types:
            if not issubclass(kind, Tensor):  # it calls again, with plain tensors
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        x, name = args[0] if args else None, getattr(func, "__name__", "")
        named = any(isinstance(value, Tensor) for value in kwargs.values())
        if not isinstance(x, Tensor) or not x.numel() or named:
            return func(*args, **kwargs)
        if func is F.linear and args[1].ndim == 2:
            return self._linear(*args, **kwargs)
        in_place = name.endswith("_") and name[:-1] in _FUNCTIONS
        if name in _FUNCTIONS or in_place:
            y = _in_chunks(func, args, kwargs)
            return x.copy_(y) if in_place or kwargs.get("inplace") else y
        if name == "add" and kwargs.get("alpha", 1) != 1:  # fused in a vector, but not in a tail
            return x + args[1] * kwargs["alpha"]
        axis = kwargs.get("dim", args[1] if len(args) > 1 and name != "norm" else None)
        if name in _REDUCTIONS and x.ndim > 1 and type(axis) is int and axis in (-1, x.ndim - 1):
            return torch.cat([func(row.contiguous(), *args[1:], **kwargs) for row in x.split(1)])
        return func(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows, tile = x.reshape(-1, x.shape[-1]), self._tile(weight)
        y = torch.cat([F.linear(_padded(part, tile), weight) for part in rows.split(tile)])
        y = y[: len(rows)].view(*x.shape[:-1], -1)
        return y if bias is None else y + bias

    def _tile(self, weight: Tensor) -> int:
        """One row at a time, if for this shape BLAS treats a tile's rows unequally."""
        key = weight.shape, weight.stride(), weight.dtype, torch.get_num_threads()
        if key not in self._tiles:
            generator = torch.Generator().manual_seed(0)
            trial = torch.empty_like(weight).uniform_(-1, 1, generator=generator)
            rows = weight.new_empty(8, weight.shape[1]).uniform_(-1, 1, generator=generator)
            products = (F.linear(row.repeat(_TILE, 1), trial) for row in rows)
            # A 16-bit result would hide most differences.
            even = weight.dtype == torch.float32 and all((y == y[0]).all() for y in products)
            self._tiles[key] = _TILE if even else 1
        return self._tiles[key]


def _padded(x: Tensor, length: int) -> Tensor:
    """A copy in fresh, and so aligned, memory."""
    padded = x.new_zeros(length, *x.shape[1:])
    padded[: len(x)] = x
    return padded


def _in_chunks(func: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    count = 2 if len(args) > 1 and isinstance(args[1], Tensor) else 1
    operands = torch.broadcast_tensors(*args[:count])
    size = operands[0].numel()
    chunks = [_padded(x.flatten(), size + -size % _CHUNK).split(_CHUNK) for x in operands]
    y = torch.cat([func(*chunk, *args[count:], **kwargs) for chunk in zip(*chunks, strict=True)])
    return y[:size].view(operands[0].shape)
