"""The memory of the paged cache and of recurrent states: who shares it, and how much to take."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from archzoo.device import free_bytes
from archzoo.errors import ArchzooError
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.specs import LayerCache
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.stateful import KVLayer, StateLayer
from archzoo.quant.kv_scales import Scales

CPU_BYTES = 4 << 30
"""The default on a CPU, where memory is committed only as it is written."""
CPU_PAGE, GPU_PAGE = 16, 64
"""Tokens in a page."""
MAX_TABLES = 8
"""Each costs the host a little time in every step."""

Layer = TypeVar("Layer", bound=nn.Module)


def layers_of(model: nn.Module, kind: type[Layer]) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, kind)]


def token_bytes(layer: KVLayer, dtype: torch.dtype) -> int:
    return sum(map(prod, layer._cached())) * _held_as(layer, dtype).itemsize


def state_bytes(layer: StateLayer, dtype: torch.dtype) -> int:
    return sum(prod(shape) * (own or dtype).itemsize for shape, own in layer._states())


def refuse_state(model: nn.Module, option: str) -> None:
    if layers := layers_of(model, StateLayer):
        raise ArchzooError(
            f"{option} does not work with recurrent state, which this model keeps in its "
            f"{type(layers[0]).__name__} layers"
        )


def use_fp8(model: CausalLM, scales: Scales) -> None:
    """Have the cache hold FP8. A block without scales gets ones."""
    for index, block in enumerate(model.blocks):
        for layer in layers_of(block, KVLayer):
            layer._cache_scales = scales.get(index, (1.0, 1.0))


class CacheLocation(NamedTuple):
    table: int
    buffer: int
    """Layers of different tables share a shelf: one tensor, in which each has its own pages."""


class CachePlan:
    """Layers of one window form groups of one size, each with a page table.

    Any table can then use any page, so what a window gives back serves longer or more requests.
    The plan covers the whole model, so that the stages of a pipeline schedule alike. Only the
    blocks of this stage get memory, and the layers of a draft `beside` it.
    """

    def __init__(
        self, model: CausalLM, dtype: torch.dtype, max_length: int, beside: nn.Module | None = None
    ) -> None:
        self._dtype = dtype
        windows = {
            layer: layer.window if layer.window and layer.window < max_length else None
            for layer in layers_of(model, KVLayer)
        }
        draft = [] if beside is None else layers_of(beside, KVLayer)
        self.windows, places = _with_draft(windows, draft, dtype)
        """Each table's window."""
        stage = getattr(model, "_stage", None) or range(len(model.blocks))
        foreign = {m for i, b in enumerate(model.blocks) if i not in stage for m in b.modules()}
        self._places = {layer: place for layer, place in places.items() if layer not in foreign}
        recurrent = layers_of(model, StateLayer)
        self.stateful = bool(recurrent)
        self._recurrent = [layer for layer in recurrent if layer not in foreign]
        self.state_bytes = sum(state_bytes(layer, dtype) for layer in self._recurrent)
        """For each request."""
        buffers = {place.buffer: layer for layer, place in self._places.items()}
        self.slot_bytes = sum(token_bytes(layer, dtype) for layer in buffers.values())
        """For one token in one table."""

    def sizes(self, device: torch.device, tokens: int | None, length: int) -> tuple[int, int]:
        """The tokens that every layer has room for, and the number of state slots.

        By default they take half of the GPU's free memory, and the states at most half of that.
        """
        budget = (free_bytes(device) or 0) // 2 if device.type == "cuda" else CPU_BYTES
        states = 0
        if self.stateful:
            wanted = min(2 * MAX_SEQUENCES, tokens // 8 if tokens else 2 * MAX_SEQUENCES)
            states = max(2, min(wanted, budget // 2 // max(self.state_bytes, 1)))
        room = (budget - states * self.state_bytes) // max(self.slot_bytes * len(self.windows), 1)
        return tokens or max(1, min(room, MAX_SEQUENCES * length)), states

    def nbytes(self, slots: int, states: int) -> int:
        return slots * self.slot_bytes + states * self.state_bytes

    def allocate(self, slots: int, states: int, device: torch.device) -> dict[nn.Module, Any]:
        """Uninitialised: no backend reads a slot that was not written."""
        try:
            return dict(self._allocate(slots, states, device))
        except (RuntimeError, TypeError):  # TypeError: a size past 64 bits
            pass  # raised outside, so that no traceback holds on to the memory
        raise ArchzooError(
            f"a cache of {slots // len(self.windows)} tokens needs "
            f"{self.nbytes(slots, states) / 1e9:.1f} GB, more than is free on {device}; "
            "pass a smaller cache_tokens"
        )

    def _allocate(
        self, slots: int, states: int, device: torch.device
    ) -> Iterator[tuple[nn.Module, Any]]:
        buffers: dict[int, list[Tensor]] = {}
        for layer, (table, buffer) in self._places.items():
            if buffer not in buffers:
                buffers[buffer] = [
                    torch.empty(h, slots, size, device=device, dtype=_held_as(layer, self._dtype))
                    for h, size in layer._cached()
                ]
            keys, values = buffers[buffer]
            yield layer, LayerCache(keys, values, *layer._cache_scales or (1.0, 1.0), table)
        for recurrent in self._recurrent:
            memory = [
                torch.empty(states, *shape, device=device, dtype=own or self._dtype)
                for shape, own in recurrent._states()
            ]
            yield recurrent, tuple(memory)


def _with_draft(
    windows: dict[KVLayer, int | None], draft: list[KVLayer], dtype: torch.dtype
) -> tuple[Sequence[int | None], dict[KVLayer, CacheLocation]]:
    """A small draft gets shelves of its own, though the pages of other tables lie idle in them.

    A large one is grouped with the target, at the cost of the windows if their keys differ in form.
    """
    tables, places = _grouped(windows)
    target, own = (sum(token_bytes(layer, dtype) for layer in kind) for kind in (windows, draft))
    if draft and (tables[0] is not None or 2 * (len(tables) - 1) * own > target):
        return _grouped(windows | dict.fromkeys(draft))
    return tables, places | {layer: CacheLocation(0, ~index) for index, layer in enumerate(draft)}


def _grouped(
    windows: dict[KVLayer, int | None],
) -> tuple[Sequence[int | None], dict[KVLayer, CacheLocation]]:
    """Each table's window, and each layer's place."""
    kinds: dict[int | None, list[KVLayer]] = {}
    for layer, window in sorted(windows.items(), key=lambda item: item[1] is not None):
        kinds.setdefault(window, []).append(layer)
    forms = {(layer._cached(), layer._cache_scales is None) for layer in windows}
    if len(forms) != 1 or len(kinds) > MAX_TABLES:  # shelves cannot be shared
        widest = None if None in kinds else max(filter(None, kinds), default=None)
        kinds = {widest: list(windows)}

    def counts(buffers: int) -> list[int]:
        return [max(1, -(-len(layers) // buffers)) for layers in kinds.values()]

    fitting = [n for n in range(len(windows) + 1, 0, -1) if sum(counts(n)) <= MAX_TABLES]
    tables: list[int | None] = []
    places: dict[KVLayer, CacheLocation] = {}
    best = min(fitting, key=lambda buffers: buffers * sum(counts(buffers)))
    for (window, layers), count in zip(kinds.items(), counts(best), strict=True):
        for index, layer in enumerate(layers):  # neighbours share shelves, and so do stages
            places[layer] = CacheLocation(len(tables) + index % count, index // count)
        tables += [window] * count
    return tables, places


def _held_as(layer: KVLayer, dtype: torch.dtype) -> torch.dtype:
    return dtype if layer._cache_scales is None else torch.float8_e4m3fn
