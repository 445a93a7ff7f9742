"""What every format comes down to: a stored weight that can give its values, or its codes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from archzoo.errors import BadCheckpoint
from archzoo.kernels.reference.elementwise import e2m1, power_scales
from archzoo.kernels.specs import Packed, cdiv
from archzoo.quant.layout import PackedLayout, pair_nibbles
from archzoo.quant.stored import LazyTensor, checked


@dataclass(frozen=True, eq=False)
class Quantised:
    """Several stored tensors that stand for one weight, and can be read as if they were it."""

    name: str
    shape: tuple[int, ...]

    dtype: ClassVar[torch.dtype] = torch.float32
    dtype_name: ClassVar[str] = "F32"

    def read(self, device: torch.device | None = None) -> Tensor:
        """The dequantised weight, in fp32."""
        raise NotImplementedError

    def turned(self) -> Self | None:
        """As [out, in], where the unquantised module is stored [in, out]; None if it cannot be.

        Most quantisers replace such a module with a linear one, so there is nothing to turn.
        """
        return self


class Codes(NamedTuple):
    """One code for each weight, and one scale and zero for each block. uint8 is for 4 bits."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    row_scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Affine(Quantised):
    """`(code - zero) * scale`, with a scale for each `block` of rows and columns.

    As in `Packed`, uint8 scales make it MXFP4, and FP8 ones NVFP4.
    """

    codes: torch.dtype
    scales: torch.dtype
    block: tuple[int, int]
    decode: Callable[[torch.device], Codes]
    zeros: bool = False
    groups: Tensor | None = None
    """Each column's block, if the columns of a block are not neighbours."""
    in_place: bool = False
    """Whether the codes lie as the unquantised weight did, even if that was [in, out]."""
    decode_part: Callable[[torch.device, tuple[slice, ...]], Codes] | None = None
    """As `decode`, but only a window of the codes, a range for each axis. The rest stays whole."""

    @cached_property
    def layout(self) -> PackedLayout | None:
        """None if the kernels cannot read it."""
        columns, width, order = self.shape[-1], self.block[1], None
        if self.groups is not None:
            in_order, order = self.groups.sort(stable=True)
            if not torch.equal(in_order, torch.arange(columns) // width):
                return None
        # A block that the kernels cannot read whole is cut into several with one scale.
        group = columns if width >= columns else gcd(width, columns, 1 << 30)
        layout = PackedLayout(self.codes, self.scales, group, self.zeros, order)
        return layout if layout.holds(columns) else None

    def read(self, device: torch.device | None = None) -> Tensor:
        codes, scales, zeros, row_scales = self.decode(device or torch.device("cpu"))
        if row_scales is not None:
            return e2m1(codes).mul_(self._each(scales.float() * row_scales))
        if scales.dtype == torch.uint8:
            return e2m1(codes).mul_(self._each(power_scales(scales)))
        values = codes.float()
        values -= (codes.dtype == torch.uint8) * 8 if zeros is None else self._each(zeros)
        return values.mul_(self._each(scales))

    def packed(self, device: torch.device) -> Packed:
        """Only if there is a `layout`."""
        layout = self.layout
        assert layout is not None
        codes, scales, zeros, row_scales = self.decode(device)
        order = None if layout.order is None else layout.order.to(device)
        codes = codes if order is None else codes[..., order]
        columns = torch.arange(0, self.shape[-1], layout.group, device=device) // self.block[1]
        return Packed(
            pair_nibbles(codes) if codes.dtype == torch.uint8 else codes,
            self._by_row(scales)[..., columns],
            None if zeros is None else self._by_row(zeros)[..., columns],
            order,
            row_scales,
        )

    def turned(self) -> Self | None:
        if not self.in_place:
            return self
        if self.groups is not None:
            return None

        def decode(device: torch.device) -> Codes:
            codes, scales, zeros, _ = self.decode(device)
            return Codes(codes.mT, scales.mT, None if zeros is None else zeros.mT)

        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        block = self.block[::-1]
        return replace(
            self, shape=shape, block=block, decode=decode, in_place=False, decode_part=None
        )

    def _by_row(self, grid: Tensor) -> Tensor:
        if self.block[0] == 1:
            return grid
        return grid[..., torch.arange(self.shape[-2], device=grid.device) // self.block[0], :]

    def _each(self, grid: Tensor) -> Tensor:
        groups = self.groups
        if groups is None:
            groups = torch.arange(self.shape[-1]) // self.block[1]
        return self._by_row(grid)[..., groups.to(grid.device)]


def grid_of(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of a weight's scales."""
    return (*shape[:-2], cdiv(shape[-2], block[0]), cdiv(shape[-1], block[1]))


def fills(shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    """Whether stored scales are that grid. Writers add and drop axes of one, but move none."""
    if len(shape) == len(grid):
        return shape == grid
    return [size for size in shape if size != 1] == [size for size in grid if size != 1]


def column_groups(g_idx: LazyTensor | None, columns: int, width: int) -> Tensor | None:
    """A stored group index, unless it only says that neighbours share a group."""
    if g_idx is None:
        return None
    groups = checked(g_idx, "I32", "I64", shape=(columns,)).read().long()
    if torch.equal(groups, torch.arange(columns) // width) or bool((groups == -1).all()):
        return None
    if groups.min() < 0 or groups.max() >= cdiv(columns, width):
        raise BadCheckpoint(f"{g_idx.name} names groups that have no scale")
    return groups
