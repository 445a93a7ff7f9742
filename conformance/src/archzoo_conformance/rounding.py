"""Making a reference round its matrix products in other ways, whatever code it runs."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INPUTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1}
"""torch's products, and which argument is the input. The matrix comes next."""


class FP8Inputs(TorchFunctionMode):
    """Rounds each row that is multiplied by a matrix."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (at := _input_of(func, args)) is not None:
            scales = args[at].abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
            rounded = (args[at] / scales).to(torch.float8_e4m3fn).to(scales) * scales
            args = *args[:at], rounded, *args[at + 1 :]
        return func(*args, **kwargs or {})


class OtherLastBits(TorchFunctionMode):
    """Moves half of each product's values to the next float, as another order of its sum might."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if _input_of(func, args) is None or not y.is_floating_point():
            return y
        factors = y.new_tensor([0, 1, 1, 2])[torch.randint(4, y.shape, generator=self._generator)]
        return y.nextafter(y * factors)


def _input_of(func: Any, args: Any) -> int | None:
    """The input's place, if the call multiplies it by a matrix or by one of a stack of them."""
    at = _INPUTS.get(name := getattr(func, "__name__", ""), len(args))
    return at if at + 1 < len(args) and (args[at + 1].ndim == 2 or name == "bmm") else None
