"""NVIDIA's ModelOpt: FP8 and NVFP4, alone or mixed."""

from typing import Literal

from pydantic import BaseModel

from archzoo.errors import BadCheckpoint
from archzoo.quant.formats.fp4 import nvfp4
from archzoo.quant.formats.fp8 import Fp8
from archzoo.quant.matrix import Affine
from archzoo.quant.quantiser import Quantiser, parse_quantize
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed

Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"]


class Layer(BaseModel):
    quant_algo: Algorithm
    group_size: int | None = None


class ModelOpt(Fp8):
    quant_algo: Literal[Algorithm, "MIXED_PRECISION"] | None
    """None where only the KV cache is quantised."""
    group_size: int | None = None
    quantized_layers: dict[str, Layer] | None = None

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        """A stack of experts has names of its own."""
        name, module = tensor.name, tensor.name.removesuffix(".weight")
        if tensor.dtype_name != "U8":
            return super().claim(tensor, unclaimed)
        if (scale := unclaimed.take(f"{name}_scale", f"{name}.scale")) is None:
            return None
        if (largest := unclaimed.take(f"{name}_amax")) is not None:
            below = unclaimed.need(f"{name}_outer_scale_denominator", *FLOATS, shape=(1,))
            return nvfp4(name, tensor, scale, largest, denominator=below)
        if (overall := unclaimed.take(f"{name}_scale_2", f"{name}.scale2")) is None:
            raise BadCheckpoint(f"the checkpoint lacks {name}_scale_2, which NVFP4 needs")
        unclaimed.drop(f"{module}.input_scale", f"{name}.input_amax", f"{name}.original_shape")
        return nvfp4(name, tensor, scale, overall)

    def imitation(self) -> Quantiser | None:
        return parse_quantize("nvfp4") if "NVFP4" in str(self.quant_algo) else super().imitation()

    def _block(self, shape: tuple[int, ...], scale: LazyTensor) -> tuple[int, int]:
        own = (self.quantized_layers or {}).get(scale.name.rpartition(".")[0], self)
        if own.quant_algo != "FP8_PB_WO":
            return Fp8()._block(shape, scale)
        size = max(own.group_size or 0, 0) or 128
        return Fp8(weight_block_size=(size, size))._block(shape, scale)
