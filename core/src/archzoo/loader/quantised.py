"""Deciding which weights stay packed."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from archzoo.errors import BadRequest, some, warn
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.embedding import Embedding, Head
from archzoo.layers.linear import Linear
from archzoo.layers.moe import Experts, Router
from archzoo.layers.parallel.partition import param_shards
from archzoo.loader.bindings import Alternatives, Binding
from archzoo.loader.match import Match, is_spare_bias
from archzoo.loader.names import settle_names
from archzoo.quant.kv_scales import is_cache_scale
from archzoo.quant.layout import PackedLayout, common
from archzoo.quant.matrix import Affine, Quantised
from archzoo.quant.quantiser import Quantiser
from archzoo.quant.stored import LazyTensor
from archzoo.registry.reader import StoredTensor


def quantised_layouts(
    model: CausalLM, quantiser: Quantiser | None, dtype: torch.dtype
) -> dict[Tensor, PackedLayout]:
    """For `quantize=`: every projection but the head, the routers and one-output gates."""
    if quantiser is None:
        return {}
    if quantiser.experts_only and not any(isinstance(m, Experts) for m in model.modules()):
        raise BadRequest("quantize='mxfp4-experts' needs a model with routed experts")
    layouts: dict[Tensor, PackedLayout] = {}
    left = {}
    for name, module in model.named_modules():
        if isinstance(module, Linear) and not isinstance(module, Head | Router):
            if quantiser.experts_only and module.stack is None:
                continue
            weight = module.get_parameter("weight")
            layout = quantiser.layout(weight.shape[-1], dtype)
            if not layout.holds(weight.shape[-1]):
                left[name] = weight.numel() * dtype.itemsize
            elif module.outputs > 1:
                layouts[weight] = layout
    if left:
        whose = "a rank's share of " if any(map(param_shards, model.modules())) else ""
        warn(
            f"groups of {quantiser.group} do not divide {whose}the inputs of {some(left, 3)}, "
            f"which stay unquantised and take {size_of(sum(left.values()))}; "
            "a smaller group may fit"
        )
    return layouts


def stored_layouts(matches: Sequence[Match], dtype: torch.dtype) -> dict[Tensor, PackedLayout]:
    """For a quantised checkpoint: each weight whose stored parts fit one layout."""
    parts: dict[Tensor, list[PackedLayout | None]] = {}
    names: dict[Tensor, str] = {}
    for binding, tensor in matches:
        for slot in binding.slots:
            parameter: Tensor = slot.module.get_parameter(slot.attribute)
            parts.setdefault(parameter, []).append(_layout(binding, tensor))
            if isinstance(tensor, Quantised):
                names.setdefault(parameter, tensor.name)
    layouts = {}
    for parameter in names:
        own = [layout for layout in parts[parameter] if layout is not None]
        layout = common(own) if len(own) == len(parts[parameter]) else None
        if layout is not None and (layout.order is None or parameter.ndim == 2):
            layouts[parameter] = layout
    if left := [parameter for parameter in names if parameter not in layouts]:
        size = size_of(sum(parameter.numel() for parameter in left) * dtype.itemsize)
        warn(
            f"no kernel reads {some((names[parameter] for parameter in left), 3)} as stored, so "
            f"they are dequantised and take {size} in {str(dtype).removeprefix('torch.')}"
        )
    return layouts


def _layout(binding: Binding, tensor: LazyTensor) -> PackedLayout | None:
    as_stored = binding.stored._as_is and not binding.transposed
    readers = all(
        slot.attribute == "weight" and isinstance(slot.module, Linear | Embedding)
        for slot in binding.slots
    )
    return tensor.layout if isinstance(tensor, Affine) and as_stored and readers else None


def size_of(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"


def dequantised(
    rules: Sequence[Alternatives], tensors: Mapping[str, LazyTensor]
) -> dict[str, StoredTensor]:
    """Each is dequantised to fp32 when it is read. What only a quantiser adds is left out."""
    known = {binding.name: binding for ways in rules for way in ways for binding in way}
    held, found = settle_names(known.keys(), tensors), {}
    for name, tensor in held.items():
        binding, shape = known.get(name), tensor.shape
        if binding is None and (is_cache_scale(name) or is_spare_bias(name, held)):
            continue
        to_out_in = isinstance(tensor, Quantised) and tensor.turned() is tensor
        if turn := to_out_in and binding is not None and binding.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        read = partial(_read, tensor, turn)
        found[tensor.name] = StoredTensor(tensor.name, shape, tensor.dtype_name, read)
    return found


def _read(tensor: LazyTensor, turn: bool) -> Tensor:
    return (tensor.read().mT if turn else tensor.read()).contiguous()
