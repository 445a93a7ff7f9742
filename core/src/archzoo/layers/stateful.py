"""Layers that keep something from step to step. The engine owns the memory."""

import torch
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import LayerCache
from archzoo.layers.module import Module
from archzoo.layers.stream import Step

StateKind = tuple[tuple[int, ...], torch.dtype | None]
"""A shape, and a dtype or None for the model's."""


class KVLayer(Module):
    """Keeps a key and a value for each token, in the paged cache."""

    window: int | None = None
    """If set, only this many of the latest tokens are ever read, the query's own included."""
    _cache_scales: tuple[float, float] | None = None
    """The scales of keys and of values, if the loader has asked for an FP8 cache."""

    def _cached(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The heads and the head size of its keys, and of its values."""
        raise NotImplementedError

    def _paged(self, step: Step) -> tuple[LayerCache, Batch]:
        """Its memory, and the batch with the page table that leads into it."""
        cache: LayerCache = step.caches[self]
        return cache, step.batch.through(cache.table)


class StateLayer(Module):
    """Keeps a state of fixed size for each request."""

    _captures = True
    """Whether its step reads the batch on the device alone, so that a graph can replay it."""

    def _states(self) -> list[StateKind]:
        raise NotImplementedError

    def _memory(self, step: Step) -> tuple[Tensor, ...]:
        """A tensor [slots, *shape] for each of `_states`. Unwritten slots may hold anything."""
        memory: tuple[Tensor, ...] = step.caches[self]
        return memory
