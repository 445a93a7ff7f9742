"""Giving a model memory on its device, or refusing before any is taken."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from archzoo.device import free_bytes
from archzoo.errors import Unsupported
from archzoo.kernels.backend import Backend
from archzoo.kernels.specs import Packed, Weight
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding
from archzoo.layers.linear import Linear
from archzoo.layers.module import has_memory, held_dtype, set_weight
from archzoo.quant.layout import PackedLayout

Layouts = Mapping[Tensor, PackedLayout]
"""The parameters that are to be packed, and how."""


def weight_bytes(model: nn.Module, dtype: torch.dtype, layouts: Layouts | None = None) -> int:
    """What `allocate` will take."""
    layouts = layouts or {}
    return sum(
        layouts[p].nbytes(p.shape) if p in layouts else p.numel() * own.itemsize
        for p, own in _held(model, dtype).items()
    )


def _held(model: nn.Module, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """The parameters of this pipeline stage, with their dtypes."""
    foreign = getattr(model, "_foreign", ())
    return {
        parameter: held_dtype(module, name, dtype)
        for module in model.modules()
        if module not in foreign
        for name, parameter in module.named_parameters(recurse=False)
    }


def allocate(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    transposed: bool = False,
    layouts: Layouts | None = None,
) -> None:
    """Give parameters uninitialised memory and move buffers; what was shared stays shared.

    With `transposed`, projections keep their shape but lie in memory column by column.
    The parameters of other pipeline stages get their final form, but on the meta device.
    """
    layouts = layouts or {}
    needed, free = weight_bytes(model, dtype, layouts), free_bytes(device)
    if free is not None and needed > free:
        raise _too_large(needed, free, device, dtype, bool(layouts))
    by_columns = {m.weight for m in model.modules() if transposed and isinstance(m, Linear)}
    held = _held(model, dtype)

    def memory_for(parameter: Tensor, dtype: torch.dtype) -> Weight:
        place = device if parameter in held else torch.device("meta")
        if parameter in layouts:
            return layouts[parameter].allocate(parameter.shape, place)
        memory = torch.empty(parameter.shape, device=place, dtype=dtype)
        if parameter in by_columns:
            memory = memory.view(memory.mT.shape).mT
        return nn.Parameter(memory, requires_grad=False)

    placed: dict[Tensor, Weight] = {}
    try:
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in placed:
                    placed[parameter] = memory_for(parameter, held_dtype(module, name, dtype))
                set_weight(module, name, placed[parameter])
            for name, buffer in list(module.named_buffers(recurse=False)):
                if buffer not in placed:
                    placed[buffer] = buffer.to(device)
                setattr(module, name, placed[buffer])
    except torch.OutOfMemoryError:
        raise _too_large(needed, free or 0, device, dtype, bool(layouts)) from None
    if isinstance(model, CausalLM):
        model._device, model._dtype = device, dtype


def arrange(model: nn.Module, backend: Backend, dtype: torch.dtype) -> None:
    """Give the packed projections the backend's layout, one at a time. A tie is kept."""
    holders: dict[int, list[Linear | Embedding]] = {}
    for module in model.modules():
        if isinstance(module, Linear | Embedding) and isinstance(module.weight, Packed):
            holders.setdefault(id(module.weight), []).append(module)
    for modules in holders.values():
        weight = modules[0].weight
        assert isinstance(weight, Packed)
        if has_memory(weight) and any(isinstance(module, Linear) for module in modules):
            weight = backend.arrange(weight, dtype)
            for module in modules:
                set_weight(module, "weight", weight)


def _too_large(
    needed: int, free: int, device: torch.device, dtype: torch.dtype, packed: bool
) -> Unsupported:
    options = ["dtype='bfloat16'"] * (dtype.itemsize > 2)
    options += ["a 4-bit model"] if packed else ["quantize='fp8'", "quantize='int4'"]
    return Unsupported(
        f"the weights need {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB available; "
        f"use {', '.join(options)} or a larger device"
    )
