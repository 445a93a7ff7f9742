"""The memory of the key-value cache, and how much of it to take."""

import torch
from torch import nn

from archzoo.checkpoint.memory import free_bytes
from archzoo.errors import ArchzooError
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.specs import LayerCache
from archzoo.layers.attention import PagedAttention

CPU_BYTES = 4 << 30
"""The default on a CPU, where memory is committed only as it is written."""


def attention_layers(model: nn.Module) -> list[PagedAttention]:
    return [module for module in model.modules() if isinstance(module, PagedAttention)]


def bytes_per_token(model: nn.Module, dtype: torch.dtype) -> int:
    return sum(2 * a.kv_heads * a.head_dim for a in attention_layers(model)) * dtype.itemsize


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
            memory = torch.empty(
                2, layer.kv_heads, slots, layer.head_dim, device=device, dtype=dtype
            )
            caches[layer] = LayerCache(*memory)
    except (RuntimeError, TypeError) as error:  # TypeError: a size past 64 bits
        caches.clear()
        size = slots * bytes_per_token(model, dtype) / 1e9
        raise ArchzooError(
            f"a cache of {slots} tokens needs {size:.1f} GB, "
            f"more than is free on {device}; pass a smaller cache_tokens"
        ) from error
    return caches
