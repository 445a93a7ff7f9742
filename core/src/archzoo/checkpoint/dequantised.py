"""A quantised checkpoint's tensors, as its unquantised original would store them."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from archzoo.checkpoint.bindings import Ways
from archzoo.checkpoint.matching import is_spare_bias
from archzoo.checkpoint.names import settle_names
from archzoo.quant.cache_scales import is_cache_scale
from archzoo.quant.matrix import Quantised
from archzoo.quant.stored import Held
from archzoo.registry.reader import StoredTensor


def dequantised(rules: Sequence[Ways], tensors: Mapping[str, Held]) -> dict[str, StoredTensor]:
    """Each is dequantised to fp32 when it is read. What only a quantiser adds is left out."""
    known = {binding.name: binding for ways in rules for way in ways for binding in way}
    held, found = settle_names(known.keys(), tensors), {}
    for name, tensor in held.items():
        binding, shape = known.get(name), tensor.shape
        if binding is None and (is_cache_scale(name) or is_spare_bias(name, held)):
            continue
        upright = isinstance(tensor, Quantised) and tensor.turned() is tensor
        if turn := upright and binding is not None and binding.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        read = partial(_read, tensor, turn)
        found[tensor.name] = StoredTensor(tensor.name, shape, tensor.dtype_name, read)
    return found


def _read(tensor: Held, turn: bool) -> Tensor:
    return (tensor.read().mT if turn else tensor.read()).contiguous()
