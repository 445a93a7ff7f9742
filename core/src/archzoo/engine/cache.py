"""The memory of the key-value cache, and how much of it to take."""

import torch
from torch import nn

from archzoo.checkpoint.memory import free_bytes
from archzoo.errors import ArchzooError
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.specs import LayerCache
from archzoo.layers.attention import PagedAttention
from archzoo.layers.causal_lm import CausalLM
from archzoo.quant.cache_scales import Scales

CPU_BYTES = 4 << 30
"""The default on a CPU, where memory is committed only as it is written."""


def attention_layers(model: nn.Module) -> list[PagedAttention]:
    return [module for module in model.modules() if isinstance(module, PagedAttention)]


def bytes_per_token(model: nn.Module, dtype: torch.dtype) -> int:
    layers = attention_layers(model)
    return sum(2 * a.kv_heads * a.head_dim * _held_as(a, dtype).itemsize for a in layers)


def use_fp8(model: CausalLM, scales: Scales) -> None:
    """Have the cache hold FP8. A block without scales gets ones."""
    for index, block in enumerate(model.blocks):
        for layer in attention_layers(block):
            layer._cache_scales = scales.get(index, (1.0, 1.0))


def default_tokens(model: nn.Module, device: torch.device, dtype: torch.dtype, length: int) -> int:
    """Half of the card's free memory, but no more than a full batch of this length can use."""
    budget = (free_bytes(device) or 0) // 2 if device.type == "cuda" else CPU_BYTES
    return max(1, min(budget // max(bytes_per_token(model, dtype), 1), MAX_SEQUENCES * length))


def allocate_cache(
    model: nn.Module, slots: int, device: torch.device, dtype: torch.dtype
) -> dict[nn.Module, LayerCache]:
    """Uninitialised: no back end reads a slot that was not written."""
    caches: dict[nn.Module, LayerCache] = {}
    try:
        for layer in attention_layers(model):
            shape = 2, layer.kv_heads, slots, layer.head_dim
            keys, values = torch.empty(shape, device=device, dtype=_held_as(layer, dtype))
            caches[layer] = LayerCache(keys, values, *layer._cache_scales or ())
    except (RuntimeError, TypeError) as error:  # TypeError: a size past 64 bits
        caches.clear()
        size = slots * bytes_per_token(model, dtype) / 1e9
        raise ArchzooError(
            f"a cache of {slots} tokens needs {size:.1f} GB, "
            f"more than is free on {device}; pass a smaller cache_tokens"
        ) from error
    return caches


def _held_as(layer: PagedAttention, dtype: torch.dtype) -> torch.dtype:
    return dtype if layer._cache_scales is None else torch.float8_e4m3fn
