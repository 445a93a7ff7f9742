"""Quantising weights as they are loaded, by rounding to the nearest code."""

from dataclasses import dataclass

import torch
from torch import Tensor

from archzoo.errors import BadRequest
from archzoo.kernels.reference.elementwise import power_scales
from archzoo.kernels.specs import FP8_MAX, MXFP4_GROUP, NVFP4_GROUP, Packed
from archzoo.quant.layout import PackedLayout, pair_nibbles

_CHUNK = 1 << 25
"""Weights that are held in fp32 at one time."""
_LEAST_SCALE = 2.0**-24
"""The least that float16 holds. It keeps a row of zeros from dividing by zero."""


@dataclass(frozen=True)
class Quantiser:
    """A scale for each row or each group. Integers of 4 bits have a zero beside it."""

    codes: torch.dtype
    group: int | None = None
    per_tensor: bool = False
    mxfp4: bool = False
    nvfp4: bool = False
    """Its `group` is two of NVFP4's, which is what the kernels read at once."""
    experts_only: bool = False

    def layout(self, columns: int, dtype: torch.dtype) -> PackedLayout:
        if self.mxfp4:
            return PackedLayout(self.codes, torch.uint8, MXFP4_GROUP)
        if self.nvfp4:
            return PackedLayout(self.codes, torch.float8_e4m3fn, NVFP4_GROUP)
        if self.group is None or self.codes != torch.uint8:
            return PackedLayout(self.codes, torch.float32, self.group or columns)
        return PackedLayout(self.codes, dtype, self.group, zeros=True)

    def pack(
        self, weight: Tensor, device: torch.device, dtype: torch.dtype, out: Packed | None = None
    ) -> Packed:
        """A matrix or a stack of them, from any device, a few rows at a time."""
        columns = weight.shape[-1]
        layout = self.layout(columns, dtype)
        packed = layout.allocate(weight.shape, device) if out is None else out
        step = max(1, _CHUNK // columns)
        pairs = [(weight, packed)]
        if weight.ndim == 3:
            pairs = [(matrix, packed[index]) for index, matrix in enumerate(weight)]
        for matrix, target in pairs:
            peak = torch.stack(matrix.aminmax()).abs().max().item() if self.per_tensor else None
            for start in range(0, len(matrix), step):
                rows = matrix[start : start + step].to(device).to(torch.float32, copy=True)
                groups, part = rows.unflatten(1, (-1, layout.group)), target[start : start + step]
                if self.mxfp4:
                    _round_to_mxfp4(groups, part)
                elif self.nvfp4:
                    _round_to_nvfp4(groups, part)
                else:
                    self._round(groups, part, peak)
        return packed

    def _round(self, groups: Tensor, out: Packed, peak: float | None) -> None:
        low, high = groups.aminmax(dim=-1)
        low, high = low.clamp_(max=0), high.clamp_(min=0)
        # By a tensor: a GPU would multiply by a number's reciprocal, and round ties otherwise.
        if out.zeros is not None:
            scales = (high - low) / high.new_full((), 15)
        else:
            peaks = torch.maximum(high, -low) if peak is None else high.fill_(peak)
            scales = peaks / high.new_full((), 127.5 if self.codes == torch.int8 else FP8_MAX)
        # Codes are chosen against the scales as they will be stored.
        scales = out.scales.copy_(scales.clamp_(min=_LEAST_SCALE)).float()
        groups /= scales[..., None]
        if out.zeros is not None:
            zeros = out.zeros.copy_((-low / scales).round_().clamp_(0, 15))
            codes = groups.round_().add_(zeros[..., None]).clamp_(0, 15)
            out.codes.copy_(pair_nibbles(codes.flatten(1).to(torch.uint8)))
        elif self.codes == torch.int8:
            out.codes.copy_(groups.round_().clamp_(-128, 127).flatten(1))
        else:
            out.codes.copy_(groups.clamp_(-FP8_MAX, FP8_MAX).flatten(1))


def _round_to_mxfp4(groups: Tensor, out: Packed) -> None:
    """Each scale is the least that clips nothing, so what was MXFP4 once keeps its values."""
    fraction, exponent = torch.frexp(groups.abs().amax(-1))
    out.scales.copy_((exponent + 124 + (fraction > 0.75)).clamp_(1, 254))
    _round_to_e2m1(groups, power_scales(out.scales), out)


def _round_to_nvfp4(groups: Tensor, out: Packed) -> None:
    """A row's scale is a power of two, so that a TP rank's share rounds as the whole row does."""
    assert out.row_scales is not None
    wanted = groups.abs().amax(-1) / groups.new_full((), 6)
    exponents = torch.frexp(wanted.amax(-1, keepdim=True)).exponent
    out.row_scales.copy_(power_scales((exponents + 127 - 8).clamp_(32, 254)))
    out.scales.copy_((wanted / out.row_scales).clamp_(min=2.0**-9))
    _round_to_e2m1(groups, out.scales.float() * out.row_scales, out)


def _round_to_e2m1(groups: Tensor, scales: Tensor, out: Packed) -> None:
    sizes = groups.abs().div_(scales[..., None]).clamp_(max=6)
    # Values lie 0.5 apart up to 2, then 1 apart up to 4, and then comes 6.
    codes = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4).round_()
    out.codes.copy_(pair_nibbles(codes.add_(groups < 0, alpha=8).flatten(1).to(torch.uint8)))


_NAMED = {
    **dict.fromkeys(("fp8", "fp8wo", "fp8dq-per_row"), Quantiser(torch.float8_e4m3fn)),
    "fp8dq-per_tensor": Quantiser(torch.float8_e4m3fn, per_tensor=True),
    **dict.fromkeys(("int8", "int8wo", "int8dq"), Quantiser(torch.int8)),
    "int4": Quantiser(torch.uint8, 128),
    **{
        f"{name}-{group}": Quantiser(torch.uint8, group)
        for name in ("int4", "int4wo")
        for group in (32, 64, 128, 256)
    },
    "mxfp4": Quantiser(torch.uint8, 32, mxfp4=True),
    "mxfp4-experts": Quantiser(torch.uint8, 32, mxfp4=True, experts_only=True),
    "nvfp4": Quantiser(torch.uint8, 32, nvfp4=True),
}


def parse_quantize(name: str | None) -> Quantiser | None:
    if name is not None and not (isinstance(name, str) and name in _NAMED):
        raise BadRequest(f"quantize={name!r} is not supported; use {', '.join(_NAMED)}")
    return None if name is None else _NAMED[name]
