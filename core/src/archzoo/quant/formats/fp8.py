"""FP8 with a scale for each tensor, row or block, as each of its writers stores it."""

import re
from math import prod
from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from archzoo.errors import BadCheckpoint
from archzoo.kernels.specs import MXFP4_GROUP
from archzoo.quant.formats.base import Format
from archzoo.quant.formats.fp4 import mxfp4, powers_of_two
from archzoo.quant.matrix import Affine, Codes, fills, grid_of
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed, checked

_INPUT_SCALES = "input_scale", "activation_scale", "input_scale_ub"
_SHARD = re.compile(r"(.+)\.shard_\d+")
"""A large table is stored in runs of rows, which may have one scale between them."""


class Fp8(Format):
    """transformers', vLLM's and DeepSeek's. The scales multiply, even those named `_inv`."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    activation_scheme: Literal["static", "dynamic"] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8", "fp4"] | None = None

    _keeps_orientation: ClassVar[bool] = True
    """Whether a module that is stored [in, out] when unquantised still is."""

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        if tensor.dtype_name not in ("F8_E4M3", "I8") or len(tensor.shape) < 2 or 0 in tensor.shape:
            return None
        name, module = tensor.name, tensor.name.removesuffix(".weight")
        scale = unclaimed.take(f"{name}_scale_inv", f"{name}_scale", f"{module}.scale")
        if scale is None and (shard := _SHARD.fullmatch(module)):
            scale = unclaimed.share(f"{shard[1]}.weight_scale")
        if scale is None:
            return None
        checked(scale, *FLOATS, "F8_E8M0", "U8")
        unclaimed.drop(*(module + joint + kind for joint in "._" for kind in _INPUT_SCALES))
        if tensor.dtype_name == "I8":  # DeepSeek's FP4 experts
            return mxfp4(name, tensor, scale)
        if is_mxfp8 := scale.dtype_name == "U8":
            own = Fp8(weight_block_size=self.weight_block_size or (1, MXFP4_GROUP))
            block, dtype = own._block(tensor.shape, scale), torch.bfloat16
        else:
            block, dtype = self._block(tensor.shape, scale), self._scale_dtype(scale)
        grid = grid_of(tensor.shape, block)

        def decode(device: torch.device) -> Codes:
            scales = powers_of_two(scale) if is_mxfp8 else self._multipliers(scale.read().to(dtype))
            scales = scales.to(device)
            scales = scales.reshape(()).expand(grid) if scales.numel() == 1 else scales
            return Codes(tensor.read(device), scales.reshape(grid))

        codes, in_place = torch.float8_e4m3fn, self._keeps_orientation
        return Affine(name, tensor.shape, codes, dtype, block, decode, in_place=in_place)

    def imitation(self) -> Quantiser | None:
        """In memory every row has its own copy of its blocks' scales."""
        block = self.weight_block_size
        return None if block is None else Quantiser(torch.float8_e4m3fn, block[1])

    def _scale_dtype(self, scale: LazyTensor) -> torch.dtype:
        return scale.dtype or torch.float32

    def _multipliers(self, scales: Tensor) -> Tensor:
        return scales

    def _block(self, shape: tuple[int, ...], scale: LazyTensor) -> tuple[int, int]:
        """What one scale covers."""
        rows, columns = shape[-2:]
        stated = self.weight_block_size
        for block in [stated] if stated else [(rows, columns), (1, columns)]:
            if fills(scale.shape, grid_of(shape, block)):
                return block
        if prod(scale.shape) == 1:
            return rows, columns
        raise BadCheckpoint(
            f"{scale.name} is {list(scale.shape)}, which does not fit a weight {list(shape)} "
            f"with weight_block_size={stated and list(stated)}"
        )


class GptqModelFp8(Fp8):
    """GPTQModel's. It has the same method and tensor names, but its scales divide."""

    weight_scale_semantics: Literal["inverse"] | None = None
    format: Literal["float8_e4m3fn", "float8_e4m3", "e4m3", "fp8"] = "float8_e4m3fn"

    _keeps_orientation = False

    def _scale_dtype(self, scale: LazyTensor) -> torch.dtype:
        return torch.float32

    def _multipliers(self, scales: Tensor) -> Tensor:
        return scales.reciprocal()

    def _block(self, shape: tuple[int, ...], scale: LazyTensor) -> tuple[int, int]:
        """Modules may override the block. Blocks always divide the weight, so the grid tells."""
        if len(scale.shape) != 2 or 0 in scale.shape:
            return Fp8()._block(shape, scale)
        (height, spare_rows), (width, spare_columns) = map(divmod, shape[-2:], scale.shape)
        if spare_rows or spare_columns or len(shape) != 2:
            return super()._block(shape, scale)
        return height, width
