"""Matmuls that read int8 and int4 weights without dequantising them, in fp32.

torch's quantised `embedding_bag` sums rows of integer codes, each times an fp32 weight, with a
kernel that FBGEMM generates at run time. If a row holds one input's codes for a tile of outputs,
and its weight is that input, then a bag is one group's share of `x @ weight.T`, before its scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.specs import Packed, cdiv

TILE_BYTES = 96
"""Of one input's codes in a tile. AVX2's registers hold that many sums, so int8 takes one pass."""
MIN_WEIGHTS = 1 << 15
"""Below this, dequantising a matrix costs little more than the calls that avoid it."""
BAG_ROWS = {8: 8, 4: 4}
"""By bits. Each row costs the bags as much again, so for more it is faster to call BLAS."""
CHUNK = 1 << 22
"""Weights in one call, which bounds the memory for partial sums and dequantised tiles."""


class _Format(NamedTuple):
    """A row is unsigned codes, then a scale and a bias. Ours are 1 and `-zero`."""

    bag: Any
    unpack: Any
    floats: torch.dtype
    zero: int


@cache
def _format(bits: int) -> _Format | None:
    """None unless this build of torch has FBGEMM's kernels, which are for x86 with AVX2."""
    name = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
    ops: list[Any] = [
        getattr(torch.ops.quantized, f"{name}_{op}", None) for op in ("rowwise_offsets", "unpack")
    ]
    if None in ops or "fbgemm" not in torch.backends.quantized.supported_engines:
        return None
    floats = torch.float32 if bits == 8 else torch.float16
    return _Format(ops[0].default, ops[1].default, floats, 1 << bits - 1)


@dataclass(frozen=True, kw_only=True)
class Tiled(Packed):
    """An int8 or int4 weight, transposed in tiles of outputs. The last tile is padded.

    `codes` is uint8 [..., tiles * in, bytes], rows as in `_Format`. `scales` and `zeros` are
    [..., tiles, groups, outputs in a tile], and `zeros` are relative to the default.
    """

    outputs: int
    code_bits: int

    @staticmethod
    def of(weight: Packed) -> "Tiled | None":
        """None if there is no kernel for it, or if it is too small to gain."""
        *stack, outputs, inputs = weight.shape
        form = _format(weight.bits) if weight.kind in ("int8", "int4") else None
        if form is None or outputs * inputs < MIN_WEIGHTS:
            return None
        tiles = cdiv(outputs * weight.bits, TILE_BYTES * 8)
        width = cdiv(outputs, tiles * 8) * 8

        def tile(x: Tensor) -> Tensor:
            padded = F.pad(x, (0, 0, 0, tiles * width - outputs))
            return padded.reshape(*stack, tiles, width, -1).mT

        codes, zeros = tile(weight.codes.view(torch.uint8)), weight.zeros
        if weight.bits == 8:
            codes.bitwise_xor_(form.zero)
        else:
            codes, zeros = _swap_nibbles(codes), None if zeros is None else zeros - form.zero
        ending = torch.tensor([1, -form.zero], dtype=form.floats, device="cpu").view(torch.uint8)
        table = codes.new_empty(*stack, tiles, inputs, codes.shape[-1] + len(ending))
        table[..., : -len(ending)], table[..., -len(ending) :] = codes, ending
        small = outputs * inputs <= CHUNK  # then a call that converts the scales would show
        return Tiled(
            table.flatten(-3, -2),
            tile(weight.scales.float() if small else weight.scales).contiguous(),
            None if zeros is None else tile(zeros).contiguous(),
            weight.order,
            outputs=outputs,
            code_bits=weight.bits,
        )

    @property
    def bits(self) -> int:
        return self.code_bits

    @cached_property
    def shape(self) -> torch.Size:
        *stack, tiles, _, _ = self.scales.shape
        return torch.Size([*stack, self.outputs, self.codes.shape[-2] // tiles])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-2]

    def plain(self) -> Packed:
        if len(self.shape) == 2:
            return self[:]
        matrices = [self[i].plain() for i in range(self.shape[0])]
        return Packed(*map(torch.stack, zip(*(m.tensors for m in matrices), strict=True)))

    def __getitem__(self, index: int | slice | Tensor) -> Packed:
        """Matrices of a stack stay tiled. Rows are copied, into the plain form."""
        codes, scales, zeros = self.codes, self.scales, self.zeros
        if len(self.shape) > 2:
            zeros = None if zeros is None else zeros[index]
            return replace(self, codes=codes[index], scales=scales[index], zeros=zeros)
        rows = torch.arange(self.outputs, device="cpu")[index]
        tile, column = rows // scales.shape[-1], rows % scales.shape[-1]
        table, zero = codes.unflatten(0, (len(scales), -1)), self._form.zero
        zeros = None if zeros is None else zeros[tile, :, column]
        if self.bits == 8:
            codes = (table[tile, :, column] ^ zero).view(torch.int8)
        else:
            nibbles = table[tile, :, column // 2] >> (column[..., None] % 2 * 4).byte() & 15
            codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
            zeros = None if zeros is None else zeros + zero
        return Packed(codes, scales[tile, :, column], zeros, self.order)

    def product(self, x: Tensor) -> Tensor:
        """`x @ self.T`, for fp32 `x` [rows, in]."""
        x = x if self.order is None else x.index_select(1, self.order)
        if 0 < x.shape[0] <= BAG_ROWS[self.code_bits]:
            parts = [chunk._bags(x) for chunk in self._chunks]
        else:
            parts = [chunk._matmuls(x) for chunk in self._chunks]
        y = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return y if y.shape[1] == self.outputs else y[:, : self.outputs].contiguous()

    def dense(self) -> Tensor:
        """The matrix in fp32, column-major."""
        matrix = self._dequantised().transpose(0, 1).flatten(1)[:, : self.outputs]
        return (matrix if self.order is None else matrix[self.order.argsort()]).T

    @cached_property
    def _form(self) -> _Format:
        form = _format(self.bits)
        assert form is not None
        return form

    @cached_property
    def _chunks(self) -> list["Tiled"]:
        """Views of runs of tiles, with their padding."""
        (tiles, _, width), inputs = self.scales.shape, self.shape[-1]
        size = cdiv(tiles, cdiv(tiles * width * inputs, CHUNK))

        def views() -> Iterator[Tiled]:
            for start in range(0, tiles, size):
                scales = self.scales[start : start + size]
                codes = self.codes[start * inputs : (start + size) * inputs]
                zeros = None if self.zeros is None else self.zeros[start : start + size]
                yield Tiled(codes, scales, zeros, outputs=len(scales) * width, code_bits=self.bits)

        return list(views())

    def _bags(self, x: Tensor) -> Tensor:
        """A tile's bags follow one another, so that later rows find its codes in the cache."""
        (rows, inputs), (tiles, groups, width) = x.shape, self.scales.shape
        indices, offsets, repeats = _bag_indices(tiles, rows, inputs, groups)
        each = x.index_select(0, repeats).view(-1)
        sums: Tensor = self._form.bag(
            self.codes, indices, offsets, False, 0, False, each, None, True
        )
        if rows == 1:
            sums = sums.view(tiles, groups, width)
        else:
            sums = sums.view(tiles, rows, groups, width).transpose(0, 1)
        if self.zeros is not None:
            totals = x.reshape(*sums.shape[:-3], 1, groups, -1).sum(-1, keepdim=True)
            sums.addcmul_(self.zeros, totals, value=-1)
        return sums.mul_(self.scales).sum(-2).reshape(rows, tiles * width)

    def _matmuls(self, x: Tensor) -> Tensor:
        tiles = self._dequantised()
        return torch.bmm(x.expand(len(tiles), -1, -1), tiles).transpose(0, 1).flatten(1)

    def _dequantised(self) -> Tensor:
        """[tiles, in, outputs in a tile], with the inputs in stored order."""
        tiles, groups, width = self.scales.shape
        values: Tensor = self._form.unpack(self.codes).view(tiles, groups, -1, width)
        if self.zeros is not None:
            values -= self.zeros[:, :, None].float()
        return values.mul_(self.scales[:, :, None].float()).flatten(1, 2)


def _swap_nibbles(codes: Tensor) -> Tensor:
    """From pairs along the last axis but one, to pairs along the last."""
    even, odd = codes[..., 0::2], codes[..., 1::2]
    return torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], -2).flatten(-3, -2)


@lru_cache(maxsize=64)
def _bag_indices(tiles: int, rows: int, inputs: int, groups: int) -> tuple[Tensor, ...]:
    """For each tile and row of `x`: the tile's codes, where each group begins, and the row."""
    codes = torch.arange(tiles * inputs, dtype=torch.int32, device="cpu")
    indices = codes.view(tiles, 1, inputs).expand(-1, rows, -1).flatten()
    offsets = torch.arange(0, len(indices) + 1, inputs // groups, dtype=torch.int32, device="cpu")
    return indices, offsets, torch.arange(rows, device="cpu").repeat(tiles)
