"""FP8 with a scale for each tensor, row or block, as transformers, vLLM and ModelOpt store it."""

from math import prod
from typing import Literal

import torch
from pydantic import PositiveInt

from archzoo.errors import ArchzooError
from archzoo.quant.formats.base import Format
from archzoo.quant.matrix import Affine, Codes, fills, grid_of
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed, checked


class Fp8(Format):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    activation_scheme: Literal["static", "dynamic"] | None = None
    fmt: Literal["e4m3"] = "e4m3"

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        if tensor.dtype_name != "F8_E4M3" or len(tensor.shape) < 2 or 0 in tensor.shape:
            return None
        name, module = tensor.name, tensor.name.removesuffix(".weight")
        scale = unclaimed.take(f"{name}_scale_inv", f"{name}_scale", f"{module}.scale")
        if scale is None:
            return None
        checked(scale, *FLOATS, "F8_E8M0")
        unclaimed.drop(*(module + joint + kind for joint in "._" for kind in _INPUT_SCALES))
        block, dtype = self._block(tensor.shape, scale), scale.dtype or torch.float32
        grid = grid_of(tensor.shape, block)

        def decode(device: torch.device) -> Codes:
            scales = scale.read().to(dtype).to(device)
            scales = scales.reshape(()).expand(grid) if scales.numel() == 1 else scales
            return Codes(tensor.read(device), scales.reshape(grid))

        return Affine(name, tensor.shape, torch.float8_e4m3fn, dtype, block, decode, in_place=True)

    def imitation(self) -> Quantiser | None:
        """In memory every row has its own copy of its blocks' scales."""
        block = self.weight_block_size
        return None if block is None else Quantiser(torch.float8_e4m3fn, block[1])

    def _block(self, shape: tuple[int, ...], scale: LazyTensor) -> tuple[int, int]:
        """What one scale covers."""
        rows, columns = shape[-2:]
        stated = self.weight_block_size
        for block in [stated] if stated else [(rows, columns), (1, columns)]:
            if fills(scale.shape, grid_of(shape, block)):
                return block
        if prod(scale.shape) == 1:
            return rows, columns
        raise ArchzooError(
            f"{scale.name} is {list(scale.shape)}, which does not fit a weight {list(shape)} "
            f"with weight_block_size={stated and list(stated)}"
        )


class ModelOpt(Fp8):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"] | None
    """None where only the cache is quantised."""

    def _block(self, shape: tuple[int, ...], scale: LazyTensor) -> tuple[int, int]:
        blocked = self.quant_algo == "FP8_PB_WO"
        return Fp8(weight_block_size=(128, 128) if blocked else None)._block(shape, scale)


_INPUT_SCALES = "input_scale", "activation_scale", "input_scale_ub"
