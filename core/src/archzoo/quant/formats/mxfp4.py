"""MXFP4 in `_blocks` and `_scales`: E2M1 codes, and a power of two for each 32."""

from archzoo.errors import BadCheckpoint
from archzoo.quant.formats.base import Format
from archzoo.quant.formats.fp4 import mxfp4
from archzoo.quant.matrix import Affine
from archzoo.quant.quantiser import Quantiser, parse_quantize
from archzoo.quant.stored import LazyTensor, Unclaimed, checked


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
        return mxfp4(name, tensor, unclaimed.need(f"{name}_scales", "U8", shape=grid))

    def imitation(self) -> Quantiser | None:
        return parse_quantize("mxfp4-experts")
