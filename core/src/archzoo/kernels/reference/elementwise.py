"""Dequantising, norms, activations and residual adds in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.specs import FP8_MAX, MIN_AMAX, Act, Add, Function, Norm, Weight

FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight as a plain matrix, dequantised if need be."""
    if isinstance(weight, Tensor):
        return weight
    weight = weight.plain()
    codes = weight.codes
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    codes, scales = codes.unflatten(-1, (-1, weight.group)), weight.scales
    if weight.kind == "mxfp4":
        grouped, scales = e2m1(codes), power_scales(scales)
    elif weight.row_scales is not None:
        grouped, scales = e2m1(codes), scales.float() * weight.row_scales
    else:
        grouped = codes.float()
        grouped -= (weight.bits == 4) * 8 if weight.zeros is None else weight.zeros[..., None]
    matrix: Tensor = grouped.mul_(scales[..., None]).flatten(-2).to(dtype)
    return matrix if weight.order is None else matrix[..., weight.order.argsort()]


def e2m1(codes: Tensor) -> Tensor:
    """Decode E2M1 (FP4) codes, one to a byte, to fp32."""
    # Laid into a float16 with its two exponent bits lowest, a code is 2^-14 times its value.
    wide = codes.short()
    return ((wide & 7) << 9 | (wide & 8) << 12).view(torch.float16).float().mul_(2.0**14)


def power_scales(scales: Tensor) -> Tensor:
    """E8M0 bytes in fp32."""
    return (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    y = x.float()
    if norm.centered:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps)
    y = y * (norm.weight.float() + norm.offset if norm.offset else norm.weight)
    return (y if norm.bias is None else y + norm.bias).to(x.dtype)


def activate(x: Tensor, act: Act) -> Tensor:
    name = act.function
    function = FUNCTIONS[name] if isinstance(name, str) else lambda x: x * torch.sigmoid(name * x)
    if not act.gated:
        return function(x)
    gate, up = x.float().chunk(2, -1)
    if act.soft_caps is not None:
        gate_cap, up_cap = act.soft_caps
        gate = torch.tanh(gate / gate_cap) * gate_cap * torch.sigmoid(gate)
        up = torch.tanh(up / up_cap) * up_cap
    elif (limit := act.limit) is None:
        gate = function(gate)
    else:
        gate = (
            function(gate).clamp(max=limit) if act.limit_after else function(gate.clamp(max=limit))
        )
        up = up.clamp(-limit, limit)
    return (gate * (up + act.up_offset if act.up_offset else up)).to(x.dtype)


def add_to(branch: Tensor, add: Add) -> Tensor:
    if add.residual is not None:
        return torch.add(add.residual, branch, alpha=add.scale)
    return branch if add.scale == 1 else branch * add.scale


def through_fp8(x: Tensor, group: int | None) -> Tensor:
    """Round to FP8 and back, with a scale for each `group` of a row; with None, do nothing."""
    if group is None:
        return x
    groups = x.float().unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX)
    scaled = groups * (torch.full_like(amax, FP8_MAX) / amax)
    codes = scaled.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    rounded: Tensor = codes.float() * (amax / FP8_MAX)
    return rounded.flatten(-2).to(x.dtype)
