"""Base classes of layers with a KV cache or recurrent state. The engine owns their memory."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from archzoo.errors import ArchzooError, Unsupported
from archzoo.kernels.batch import Batch
from archzoo.kernels.specs import LayerCache
from archzoo.layers.module import Module
from archzoo.layers.stream import Step

StateKind = tuple[tuple[int, ...], torch.dtype | None]
"""A shape, and a dtype or None for the model's."""
M = TypeVar("M", bound=nn.Module)


class StatefulLayer(Module):
    """Has one cache, so it may run once in a forward pass: a second run would overwrite it."""

    _path: str | None = None
    """Its name in the model, for messages."""

    def _claim(self, step: Step) -> Any:
        """Its cache. The check runs on the host, so a replayed CUDA graph does not pay for it."""
        use = object()
        if step.batch.once(self, lambda: use) is not use:
            raise self._reuse_error("ran twice in one forward pass")
        return step.caches[self._owner]

    def _has_run(self, batch: Batch) -> bool:
        """In this forward pass. A layer computes its inputs before it claims its cache."""
        return self in batch._memo

    @property
    def _owner(self) -> "StatefulLayer":
        """The layer whose memory it uses."""
        return self

    def _reuse_error(self, how: str) -> Unsupported:
        name = type(self).__name__ + (f" {self._path}" if self._path else "")
        cache = "recurrent state" if isinstance(self, StateLayer) else "KV cache"
        return Unsupported(
            f"{name} {how}, which would overwrite its {cache}; pass each later use through looped()"
        )


class KVLayer(StatefulLayer):
    """Keeps a key and a value for each token, in the paged KV cache."""

    window: int | None = None
    """A sliding window: only this many of the latest tokens are read, the query's own included."""
    _cache_scales: tuple[float, float] | None = None
    """The scales of keys and of values, if the KV cache is FP8."""
    _kv_from: "KVLayer | None" = None
    """The layer whose keys and values it reads, if it stores none. That is not a child module."""

    @property
    def _owner(self) -> "KVLayer":
        return self._kv_from or self

    def _cached(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The heads and the head size of its keys, and of its values."""
        raise NotImplementedError

    def _paged(self, step: Step) -> tuple[LayerCache, Batch]:
        """Its KV cache, and the batch with its KV cache group's page table."""
        cache: LayerCache = self._claim(step)
        if self._kv_from is not None and not self._kv_from._has_run(step.batch):
            raise ArchzooError(f"{self._path} ran before {self._kv_from._path}, its kv_from")
        return cache, step.batch.through(cache.table)


class StateLayer(StatefulLayer):
    """Keeps a recurrent state of fixed size for each request."""

    _captures = True
    """Whether it reads only device tensors, so that a CUDA graph can replay it."""

    def _states(self) -> list[StateKind]:
        raise NotImplementedError

    def _memory(self, step: Step) -> tuple[Tensor, ...]:
        """A tensor [slots, *shape] for each of `_states`. Unwritten slots may hold anything."""
        memory: tuple[Tensor, ...] = self._claim(step)
        return memory


def looped(module: M) -> M:
    """Another use of a module: the same weights, with a KV cache and recurrent state of its own.

    Its parts that have neither are the original's own. The weight map covers only the original, so
    a looped block has no number there.
    """
    if isinstance(module, KVLayer) and module._kv_from is not None:
        raise Unsupported("a layer with kv_from cannot be looped")
    other = copy.copy(module)
    own = {k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, dict | list | set)}
    vars(other).update(own, _looped=True)
    for name, child in module.named_children():
        if any(isinstance(inner, StatefulLayer) for inner in child.modules()):
            setattr(other, name, looped(child))
    return other


def is_looped(module: nn.Module) -> bool:
    return "_looped" in vars(module)
