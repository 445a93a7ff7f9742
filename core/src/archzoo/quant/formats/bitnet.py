"""BitNet's ternary weights: packed four to a byte, or rounded from 16 bits as they load."""

import re
from typing import Literal, Self

import torch
from pydantic import model_validator

from archzoo.errors import Unsupported
from archzoo.quant.formats.base import Format
from archzoo.quant.matrix import Affine, Codes
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed, matrix_shape

_IN_A_BLOCK = re.compile(r".+\.\d+\..+\.weight")
_ZERO = 8
"""The 4-bit code of zero. Ternary weights are held as those."""


class BitNet(Format):
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    quantization_mode: Literal["offline", "online"] = "offline"
    use_rms_norm: Literal[False] = False
    modules_to_not_convert: list[str] | None = None

    @model_validator(mode="after")
    def _rounds_every_projection(self) -> Self:
        if self._online and self.modules_to_not_convert not in (None, ["lm_head"]):
            raise ValueError("in online mode, modules_to_not_convert may name only lm_head")
        return self

    @property
    def _online(self) -> bool:
        return self.linear_class == "autobitlinear" and self.quantization_mode == "online"

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        if not self._online:
            return self._packed(tensor, unclaimed) if tensor.dtype_name == "U8" else None
        is_matrix = tensor.dtype is not None and len(tensor.shape) == 2
        return _rounded(tensor) if is_matrix and _IN_A_BLOCK.fullmatch(tensor.name) else None

    def _packed(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine:
        """Each pair of bits holds a quarter of the rows, plus one."""
        rows, columns = matrix_shape(tensor)
        scale = unclaimed.need(f"{tensor.name}_scale", *FLOATS, shape=(1,))
        divides = self.linear_class == "bitlinear"
        if not divides and (bias := tensor.name.removesuffix("weight") + "bias") in unclaimed.left:
            raise Unsupported(f"{bias}: autobitlinear scales a bias too, which is not supported")

        def decode(device: torch.device) -> Codes:
            packed, factor = tensor.read(device), scale.read(device).float().view(1, 1)
            codes = torch.cat([packed >> shift & 3 for shift in range(0, 8, 2)])
            return Codes(codes + (_ZERO - 1), 1 / factor if divides else factor)

        shape = 4 * rows, columns
        return Affine(tensor.name, shape, torch.uint8, torch.float32, shape, decode)


def _rounded(tensor: LazyTensor) -> Affine:
    """To the nearest of minus, zero and plus the mean magnitude."""

    def decode(device: torch.device) -> Codes:
        weight = tensor.read(device).float()
        inverse = 1 / weight.abs().mean().clamp(min=1e-5)
        codes = (weight * inverse).round().clamp(-1, 1) + _ZERO
        return Codes(codes.to(torch.uint8), 1 / inverse.view(1, 1))

    shape = matrix_shape(tensor)
    return Affine(tensor.name, shape, torch.uint8, torch.float32, shape, decode)
