"""bitsandbytes: int8 with a scale for each row, and 4-bit codes that index a table."""

import json
from dataclasses import dataclass
from math import prod

import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt
from torch import Tensor

from archzoo.errors import BadCheckpoint, Unsupported
from archzoo.kernels.specs import cdiv
from archzoo.quant.bits import Window
from archzoo.quant.formats.base import Format
from archzoo.quant.matrix import Affine, Codes, Quantised
from archzoo.quant.stored import FLOATS, LazyTensor, Unclaimed, checked, matrix_shape, parsed

_WIDTHS = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
"""The bytes of each dtype that 4-bit codes may be stored as."""


class State(BaseModel):
    shape: tuple[PositiveInt, PositiveInt]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: FiniteFloat = 0.0


@dataclass(frozen=True, eq=False)
class Table(Quantised):
    """NF4 or FP4. With double quantisation, the scales are themselves codes into a table."""

    state: State
    codes: LazyTensor
    table: LazyTensor
    scales: LazyTensor
    nested: tuple[LazyTensor, LazyTensor] | None
    window: Window = ()
    """If set, it stands for just this part of the stored weight."""

    def read(self, device: torch.device | None = None) -> Tensor:
        state, scales = self.state, self.scales.read(device)
        if self.nested is not None and state.nested_blocksize is not None:
            table, outer = (held.read(device) for held in self.nested)
            scales = _looked_up(scales, table, outer, state.nested_blocksize) + state.nested_offset
        table, width = self.table.read(device), state.shape[1]
        if self.window and width % 2 == 0:
            return self._part(table, scales)
        data = self.codes.read(device).flatten().view(torch.uint8)
        codes = _nibbles(data)[: prod(state.shape)]
        return _looked_up(codes, table, scales, state.blocksize).view(state.shape)[self.window]

    def _part(self, table: Tensor, scales: Tensor) -> Tensor:
        (rows, columns), (height, width) = self.window, self.state.shape
        data = self.codes.read().flatten().view(torch.uint8)[: height * width // 2]
        held = data.view(height, -1)[rows, columns.start // 2 : cdiv(columns.stop, 2)]
        codes = _nibbles(held.to(table.device))[:, columns.start % 2 :][:, : self.shape[1]]
        row, column = (torch.arange(s.start, s.stop, device=table.device) for s in self.window)
        block = (row[:, None] * width + column).floor_divide_(self.state.blocksize)
        return table.float()[codes.int()].mul_(scales[block])


class BitsAndBytes(Format):
    def claim(self, tensor: LazyTensor, unclaimed: Unclaimed) -> Quantised | None:
        name, module = tensor.name, tensor.name.removesuffix(".weight")
        if tensor.dtype_name == "I8" and f"{module}.SCB" in unclaimed.left:
            return _int8(tensor, module, unclaimed)
        stored = unclaimed.take(*(f"{name}.quant_state.bitsandbytes__{k}" for k in ("nf4", "fp4")))
        if stored is None:
            return None
        try:
            raw = json.loads(checked(stored, "U8").read().numpy().tobytes())
        except (ValueError, RecursionError) as error:
            raise BadCheckpoint(f"{stored.name} is not readable JSON: {error}") from None
        state = parsed(State, raw, stored.name)
        count, width = prod(state.shape), _WIDTHS[checked(tensor, *_WIDTHS).dtype_name]
        checked(tensor, shape=(cdiv(count, 2 * width), 1))
        table = unclaimed.need(f"{name}.quant_map", *FLOATS, shape=(16,))
        size, nested = cdiv(count, state.blocksize), None
        if state.nested_blocksize is not None:
            outer = cdiv(size, state.nested_blocksize)
            nested = (
                unclaimed.need(f"{name}.nested_quant_map", *FLOATS, shape=(256,)),
                unclaimed.need(f"{name}.nested_absmax", *FLOATS, shape=(outer,)),
            )
        scales = unclaimed.need(f"{name}.absmax", *(["U8"] if nested else FLOATS), shape=(size,))
        return Table(name, state.shape, state, tensor, table, scales, nested)


def _int8(tensor: LazyTensor, module: str, unclaimed: Unclaimed) -> Affine:
    rows, columns = matrix_shape(tensor)
    peaks = unclaimed.need(f"{module}.SCB", *FLOATS, shape=(rows,))
    order = unclaimed.take(f"{module}.weight_format")
    if order is not None and order.read().float().any():
        raise Unsupported(f"{order.name} asks for a tiled layout, which is not supported")

    def decode(device: torch.device) -> Codes:
        return Codes(tensor.read(device), peaks.read(device).float()[:, None] / 127)

    return Affine(tensor.name, tensor.shape, torch.int8, torch.float32, (1, columns), decode)


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack([data >> 4, data & 15], -1).flatten(-2)


def _looked_up(codes: Tensor, table: Tensor, scales: Tensor, block: int) -> Tensor:
    each = scales.float().repeat_interleave(min(block, len(codes)))[: len(codes)]
    return table.float().index_select(0, codes.int()).mul_(each)
