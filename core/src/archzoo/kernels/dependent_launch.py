"""Programmatic dependent launch (PDL) for a plugin's Triton kernels. It does not import Triton."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], x: Tensor, /, *args: Any, **options: Any) -> None:
    """`kernel[grid](x, *args, **options)`, which may start while the kernel before it still runs.

    The kernel takes one more argument, `PDL: tl.constexpr`, which is true on Hopper and later. It
    must then call `pdl_wait(PDL)` before it stores anything or loads an activation.
    """
    pdl = x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)
    kernel[grid](x, *args, PDL=pdl, launch_pdl=pdl, **options)
