"""compressed-tensors: its float-, int- and pack-quantized formats, NVFP4 and MXFP4."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, model_validator
from torch import Tensor

from archzoo.errors import ArchzooError, BadCheckpoint
from archzoo.quant.bits import Window, code_dtype, recentred, unpack, unpack_window, words
from archzoo.quant.formats.base import Format
from archzoo.quant.formats.fp4 import mxfp4, nvfp4
from archzoo.quant.matrix import Affine, Codes, column_groups, fills, grid_of
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed, checked, matches, matrix_shape

Storage = Literal[
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
]
_BYTES = {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8}
_ACTIVATIONS = "input_scale", "input_global_scale", "input_zero_point", "output_zero_point"


def _pair(value: Any) -> Any:
    return value.split("x") if isinstance(value, str) else value


class Scheme(BaseModel):
    num_bits: int = Field(8, ge=2, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_pair)] = (
        None
    )
    sub_block_structure: None = None
    actorder: bool | str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "float" and (self.num_bits not in (4, 8) or not self.symmetric):
            raise ValueError("float weights must be symmetric FP8 or FP4")
        if self.fp4 and (self.strategy, self.group_size) not in (
            ("tensor_group", 16),
            ("group", 32),
        ):
            raise ValueError("FP4 weights must be NVFP4 (tensor_group, 16) or MXFP4 (group, 32)")
        if self.strategy == "tensor_group" and not self.fp4:
            raise ValueError("the tensor_group strategy is read only for NVFP4")
        sizes = {"group": self.group_size, "block": self.block_structure}
        if sizes.get(self.strategy or "", True) is None:
            raise ValueError(f"the {self.strategy} strategy needs a size")
        return self

    @property
    def fp4(self) -> bool:
        return (self.type, self.num_bits) == ("float", 4)

    def block(self, rows: int, columns: int) -> tuple[int, int]:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "tensor" or (self.strategy is None and self.group_size is None):
            return rows, columns
        whole = self.strategy == "channel" or self.group_size in (None, -1)
        return 1, columns if whole else self.group_size or columns


class Group(BaseModel):
    targets: list[str]
    weights: Scheme | None = None
    format: Storage | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Format):
    format: Storage = "dense"
    config_groups: dict[str, Group] | None = None
    sparsity_config: Sparsity | None = None

    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Affine | None:
        in_words = tensor.name.endswith(".weight_packed")
        name = tensor.name.removesuffix("_packed")
        coded = tensor.dtype_name in _BYTES and f"{name}_scale" in unclaimed.left
        if not in_words and not (coded and len(tensor.shape) > 1 and 0 not in tensor.shape):
            return None
        module = name.removesuffix(".weight")
        unclaimed.drop(*(f"{module}.{kind}" for kind in _ACTIVATIONS))
        stated = unclaimed.take(f"{name}_shape")
        if in_words and tensor.dtype_name == "U8":
            return self._fp4(name, tensor, unclaimed)
        shape = _unpacked_shape(tensor, stated) if in_words else tensor.shape
        scale = unclaimed.need(f"{name}_scale", *FLOATS)
        zero_and_order = unclaimed.take(f"{name}_zero_point"), unclaimed.take(f"{name}_g_idx")
        errors = []
        for scheme in self._schemes(module):
            try:
                return _weight(name, shape, scheme, tensor, scale, *zero_and_order)
            except ArchzooError as error:
                errors.append(error)
        raise errors[0] if errors else BadCheckpoint(f"no config group has weights for {module}")

    def _fp4(self, name: str, codes: LazyTensor, unclaimed: Unclaimed) -> Affine:
        if not any(scheme.fp4 for scheme in self._schemes(name.removesuffix(".weight"))):
            raise BadCheckpoint(f"{codes.name} is U8, but no config group gives it FP4 weights")
        if (scale := unclaimed.need(f"{name}_scale", "F8_E4M3", "U8")).dtype_name == "U8":
            return mxfp4(name, codes, scale)
        return nvfp4(name, codes, scale, unclaimed.need(f"{name}_global_scale"), divides=True)

    def _schemes(self, module: str) -> list[Scheme]:
        """By exact name, else by pattern, else by class: there the tensors must decide."""
        targets = [
            (target, group.weights)
            for group in (self.config_groups or {}).values()
            for target in group.targets
            if group.weights is not None
        ]
        return (
            [scheme for target, scheme in targets if target == module]
            or [s for target, s in targets if target[:3] == "re:" and matches(target[3:], module)]
            or [scheme for target, scheme in targets if target[:1].isupper()]
        )


def _unpacked_shape(codes: LazyTensor, stated: LazyTensor | None) -> tuple[int, ...]:
    if stated is None:
        raise BadCheckpoint(f"the checkpoint lacks the weight_shape of {codes.name}")
    shape = tuple(checked(stated, "I64", "I32", shape=(2,)).read().tolist())
    if min(shape) < 1 or shape[0] != matrix_shape(codes)[0]:
        raise BadCheckpoint(f"{stated.name} says {list(shape)}, which does not fit {codes.name}")
    return shape


def _weight(
    name: str,
    shape: tuple[int, ...],
    scheme: Scheme,
    codes: LazyTensor,
    scale: LazyTensor,
    zero: LazyTensor | None,
    g_idx: LazyTensor | None,
) -> Affine:
    bits, (rows, columns), in_words = scheme.num_bits, shape[-2:], codes.name != name
    if scheme.type == "float" or not in_words:
        dtype = _BYTES[checked(codes, "F8_E4M3" if scheme.type == "float" else "I8").dtype_name]
    else:
        checked(codes, "I32", shape=(rows, words(columns, bits)))
        dtype = code_dtype(bits)
    block = scheme.block(rows, columns)
    grid = grid_of(shape, block)
    if not fills(scale.shape, grid):
        checked(scale, shape=grid)
    if scheme.actorder in (True, "group", "dynamic") and g_idx is None:
        raise BadCheckpoint(f"the checkpoint lacks {name}_g_idx, which actorder needs")
    if zero is not None and in_words and zero.dtype_name == "I32":
        checked(zero, shape=(words(grid[0], bits), grid[1]))
    elif zero is not None and not fills(zero.shape, grid):
        checked(zero, shape=grid)
    if scheme.symmetric:
        if zero is not None and _signed_zeros(zero, bits, grid).any():
            raise BadCheckpoint(f"{zero.name} is not zero, though its scheme is symmetric")
        zero = None
    elif zero is None:
        raise BadCheckpoint(f"the checkpoint lacks {name}_zero_point, which its scheme needs")
    else:
        checked(zero, "I8", *["I32"] * in_words)

    def with_scales(stored: Tensor, device: torch.device | None) -> Codes:
        zeros = None
        if zero is not None:
            zeros = (_signed_zeros(zero, bits, grid) + 8 * (dtype == torch.uint8)).to(device)
        stored = recentred(stored, bits) if in_words else stored
        return Codes(stored, scale.read(device).reshape(grid), zeros)

    def decode(device: torch.device) -> Codes:
        stored = codes.read(device)
        return with_scales(unpack(stored, bits, columns) if in_words else stored, device)

    def decode_part(device: torch.device, window: Window) -> Codes:
        return with_scales(unpack_window(codes.read(), bits, window, device), None)

    groups, scales = column_groups(g_idx, columns, block[1]), scale.dtype or torch.float32
    part = decode_part if in_words else None
    return Affine(name, shape, dtype, scales, block, decode, zero is not None, groups, True, part)


def _signed_zeros(zero: LazyTensor, bits: int, grid: tuple[int, ...]) -> Tensor:
    stored = zero.read()
    if stored.dtype == torch.int32 and stored.shape == (words(grid[0], bits), grid[1]):
        stored = unpack(stored.T, bits, grid[0]).T.short() - (1 << bits - 1)
    return stored.to(torch.int8).reshape(grid)
