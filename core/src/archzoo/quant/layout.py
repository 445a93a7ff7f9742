"""What a packed weight will look like, before it has any memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import torch
from torch import Tensor

from archzoo.kernels.specs import MXFP4_GROUP, NVFP4_GROUP, Packed


@dataclass(frozen=True, eq=False)
class PackedLayout:
    """The dtypes and group size of a `Packed`; uint8 codes stand for 4-bit ones."""

    codes: torch.dtype
    scales: torch.dtype
    group: int
    zeros: bool = False
    order: Tensor | None = None

    @property
    def nvfp4(self) -> bool:
        return self.scales == torch.float8_e4m3fn

    def holds(self, columns: int) -> bool:
        """Whether the kernels can read a matrix of this width."""
        group = self.group
        if self.scales.itemsize == 1:
            return group == (NVFP4_GROUP if self.nvfp4 else MXFP4_GROUP) and columns % 32 == 0
        grouped = group >= 32 and group.bit_count() == 1 and columns % group == 0
        return (grouped or group == columns) and (self.codes != torch.uint8 or columns % 2 == 0)

    def nbytes(self, shape: Sequence[int]) -> int:
        count = prod(shape)
        codes = count // 2 if self.codes == torch.uint8 else count
        order = 0 if self.order is None else 4 * shape[-1]
        by_row = 4 * prod(shape[:-1]) * self.nvfp4
        return codes + count // self.group * (self.scales.itemsize + self.zeros) + order + by_row

    def allocate(self, shape: Sequence[int], device: torch.device) -> Packed:
        """Uninitialised, but for the order and for zeros, which start at their default."""
        *rows, columns = shape
        nibbles, grid = self.codes == torch.uint8, (*rows, columns // self.group)
        return Packed(
            torch.empty(*rows, columns >> nibbles, dtype=self.codes, device=device),
            torch.empty(grid, dtype=self.scales, device=device),
            torch.full(grid, 8 * nibbles, dtype=torch.int8, device=device) if self.zeros else None,
            None if self.order is None else self.order.to(device, torch.int32),
            torch.empty(*rows, 1, dtype=torch.float32, device=device) if self.nvfp4 else None,
        )


def common(layouts: Sequence[PackedLayout]) -> PackedLayout | None:
    """One layout for the parts of a fused weight, if they agree in codes, group and order."""
    first = layouts[0]
    for other in layouts[1:]:
        if (other.codes, other.group) != (first.codes, first.group):
            return None
        if other.scales != first.scales and 1 in (other.scales.itemsize, first.scales.itemsize):
            return None
        if other.order is None or first.order is None:
            if other.order is not first.order:
                return None
        elif not torch.equal(other.order, first.order):
            return None
    scales = reduce(torch.promote_types, {layout.scales for layout in layouts})
    return replace(first, scales=scales, zeros=any(layout.zeros for layout in layouts))


def pair_nibbles(codes: Tensor) -> Tensor:
    """uint8 codes below 16, two to a byte."""
    return codes[..., 0::2] | codes[..., 1::2] << 4
