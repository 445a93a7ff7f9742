"""MXFP4 in `_blocks` and `_scales`: E2M1 codes, and a power of two for each 32."""

import torch

from archzoo.errors import BadCheckpoint
from archzoo.quant.bits import Window, unpack, unpack_window
from archzoo.quant.formats.base import Format
from archzoo.quant.matrix import Affine, Codes
from archzoo.quant.quantiser import Quantiser, parse_quantize
from archzoo.quant.stored import LazyTensor, Unclaimed, checked

_NOT_A_NUMBER = 255


class Mxfp4(Format):
    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        name = tensor.name.removesuffix("_blocks")
        if name == tensor.name:
            return None
        grid = checked(tensor, "U8").shape[:-1]
        if len(grid) not in (2, 3) or 0 in grid or tensor.shape[-1] != 16:
            raise BadCheckpoint(
                f"{tensor.name} is {list(tensor.shape)}, but MXFP4 is stored as "
                "[experts, outputs, inputs / 32, 16]"
            )
        scale, columns = unclaimed.need(f"{name}_scales", "U8", shape=grid), 32 * grid[-1]

        def scales(device: torch.device | None, window: Window = ()) -> torch.Tensor:
            found = scale.read(device)
            if bool((found[window] == _NOT_A_NUMBER).any()):
                raise BadCheckpoint(f"{scale.name} holds {_NOT_A_NUMBER}, which stands for NaN")
            return found

        def decode(device: torch.device) -> Codes:
            return Codes(unpack(tensor.read(device), 4, 32).flatten(-2), scales(device))

        def decode_part(device: torch.device, window: Window) -> Codes:
            codes = unpack_window(tensor.read().flatten(-2), 4, window, device)
            return Codes(codes, scales(None, window[:-1]))

        shape, byte = (*grid[:-1], columns), torch.uint8
        return Affine(name, shape, byte, byte, (1, 32), decode, decode_part=decode_part)

    def imitation(self) -> Quantiser | None:
        return parse_quantize("mxfp4-experts")
