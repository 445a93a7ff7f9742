"""E2M1 codes, two to a byte, as every writer of MXFP4 and NVFP4 stores them under its own names."""

from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from archzoo.errors import BadCheckpoint
from archzoo.kernels.reference.elementwise import power_scales
from archzoo.kernels.specs import MXFP4_GROUP, NVFP4_GROUP
from archzoo.quant.bits import Window, unpack, unpack_window
from archzoo.quant.matrix import Affine, Codes
from archzoo.quant.stored import FLOATS, LazyTensor, checked

_E8M0_NAN, _E4M3_NAN = 255, 127


def mxfp4(name: str, codes: LazyTensor, scale: LazyTensor) -> Affine:
    """A power of two for each 32 inputs."""
    return _weight(name, codes, checked(scale, "U8", "F8_E8M0"), torch.uint8)


def nvfp4(
    name: str,
    codes: LazyTensor,
    scale: LazyTensor,
    overall: LazyTensor,
    divides: bool = False,
    denominator: LazyTensor | None = None,
) -> Affine:
    """An E4M3 scale for each 16 inputs, and an `overall` one for each matrix.

    A `denominator`, one number, divides each of those.
    """
    weight = _weight(name, codes, checked(scale, "F8_E4M3"), torch.float8_e4m3fn)
    *stack, rows, _ = weight.shape
    if prod(checked(overall, *FLOATS).shape) != 1:
        checked(overall, shape=tuple(stack))

    def with_overall(found: Codes) -> Codes:
        stored = overall.read().float()
        factors = stored.reciprocal() if divides else stored
        if denominator is not None:
            factors = factors / denominator.read().float().reshape(())
        if not bool(factors.isfinite().all()):
            raise BadCheckpoint(f"{overall.name} is no usable scale: {stored.tolist()!s:.80}")
        factors = factors.to(found.scales.device).view([-1, 1, 1][not stack :])
        return found._replace(row_scales=factors.expand(*stack, rows, 1))

    def decode_part(device: torch.device, window: Window) -> Codes:
        assert weight.decode_part is not None
        return with_overall(weight.decode_part(device, window))

    return replace(weight, decode=lambda d: with_overall(weight.decode(d)), decode_part=decode_part)


def powers_of_two(scale: LazyTensor) -> Tensor:
    """E8M0 scales that are stored as bytes. bfloat16 holds each exactly."""
    stored = scale.read()
    if int(stored.max()) == _E8M0_NAN:
        raise BadCheckpoint(f"{scale.name} holds a scale that stands for NaN")
    return power_scales(stored).bfloat16()


def _weight(name: str, codes: LazyTensor, scale: LazyTensor, kind: torch.dtype) -> Affine:
    """`codes` are [..., out, in / 2], or [..., out, groups, bytes of a group]."""
    group = MXFP4_GROUP if kind == torch.uint8 else NVFP4_GROUP
    grid = scale.shape
    if len(grid) not in (2, 3) or 0 in grid:
        raise BadCheckpoint(
            f"{scale.name} is {list(grid)}, but should be [outputs, inputs / {group}]"
        )
    shape = (*grid[:-1], grid[-1] * group)
    if codes.shape not in ((*grid[:-1], shape[-1] // 2), (*grid, group // 2)):
        raise BadCheckpoint(
            f"{scale.name} is {list(grid)}, which is not a scale for each {group} codes of "
            f"{codes.name}, {list(codes.shape)}"
        )

    def stored(device: torch.device | None) -> Tensor:
        return codes.read(device).flatten(len(grid) - 1)

    def scales(device: torch.device | None, window: Window = ()) -> Tensor:
        found = scale.read(device).view(torch.uint8)
        if int(found[window].max()) >= (_E8M0_NAN if kind == torch.uint8 else _E4M3_NAN):
            raise BadCheckpoint(f"{scale.name} holds a scale that is negative or stands for NaN")
        return found.view(kind)

    def decode(device: torch.device) -> Codes:
        return Codes(unpack(stored(device), 4, shape[-1]), scales(device))

    def decode_part(device: torch.device, window: Window) -> Codes:
        return Codes(unpack_window(stored(None), 4, window, device), scales(None, window[:-1]))

    return Affine(name, shape, torch.uint8, kind, (1, group), decode, decode_part=decode_part)
