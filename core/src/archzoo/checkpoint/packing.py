"""Deciding which weights stay packed."""

import torch
from torch import Tensor

from archzoo.errors import some, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Head
from archzoo.layers.experts import Router
from archzoo.layers.linear import Linear
from archzoo.quant.layout import Layout
from archzoo.quant.quantiser import Quantiser


def quantised_layouts(
    model: CausalLM, quantiser: Quantiser | None, dtype: torch.dtype
) -> dict[Tensor, Layout]:
    """For `quantize=`: every projection but the head, the routers and one-output gates."""
    if quantiser is None:
        return {}
    layouts, left = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, Linear) and not isinstance(module, Head | Router):
            weight, layout = module.get_parameter("weight"), quantiser.layout(module.inputs, dtype)
            if not layout.holds(module.inputs):
                left[name] = weight.numel() * dtype.itemsize
            elif module.outputs > 1:
                layouts[weight] = layout
    if left:
        warn(
            f"groups of {quantiser.group} do not divide the inputs of {some(left, 3)}, which stay "
            f"unquantised and take {size_of(sum(left.values()))}; a smaller group may fit"
        )
    return layouts


def size_of(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"
