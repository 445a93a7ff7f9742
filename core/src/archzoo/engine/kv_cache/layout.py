"""The memory of the KV cache and of recurrent states: which layers share it, and its size."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from archzoo.device import free_bytes
from archzoo.engine.kv_cache.mixed_shapes import (
    MixedBuffer,
    group_by_shape,
    keys_and_values,
    stored_shapes,
)
from archzoo.engine.kv_cache.token_caches import TokenBuffer, assign_tables
from archzoo.engine.options import EngineOptions
from archzoo.errors import BadRequest, Unsupported
from archzoo.kernels.specs import LayerCache, cdiv
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.paged import TokenCache
from archzoo.layers.stateful import KVLayer, StateLayer
from archzoo.quant.kv_scales import Scales

CPU_BYTES = 4 << 30
"""The default on a CPU, where memory is committed only as it is written."""
CPU_PAGE, GPU_PAGE = 16, 64
"""Tokens in a page."""
MAX_TABLES = 8
"""The most KV cache groups. Each has a page table, which costs host time in every step."""

Layer = TypeVar("Layer", bound=nn.Module)


def layers_of(model: nn.Module, kind: type[Layer]) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, kind)]


def storing_layers(model: nn.Module) -> list[KVLayer]:
    """Those with a KV cache of their own."""
    return [layer for layer in layers_of(model, KVLayer) if layer._kv_from is None]


def token_bytes(layer: KVLayer, dtype: torch.dtype) -> int:
    return sum(map(prod, layer._cached())) * _held_as(layer, dtype).itemsize


def bytes_per_token(model: nn.Module, dtype: torch.dtype) -> int:
    """In all layers, were none to have a sliding window."""
    values = sum(layer.width / layer.every for layer in layers_of(model, TokenCache))
    keys = sum(token_bytes(layer, dtype) for layer in storing_layers(model))
    return keys + round(values * dtype.itemsize)


def state_bytes(layer: StateLayer, dtype: torch.dtype) -> int:
    return sum(prod(shape) * (own or dtype).itemsize for shape, own in layer._states())


def refuse_state(model: nn.Module, option: str) -> None:
    if layers := layers_of(model, StateLayer):
        raise Unsupported(
            f"{option} does not work with recurrent state, which this model keeps in its "
            f"{type(layers[0]).__name__} layers"
        )


def use_fp8(model: CausalLM, scales: Scales) -> None:
    """Have the KV cache hold FP8. A block without scales gets ones."""
    if layers_of(model, TokenCache) and not layers_of(model, KVLayer):
        raise Unsupported(
            "kv_cache_dtype='fp8' does not apply to this model, which keeps all its keys in "
            "TokenCache layers, in its own dtype; leave the option out"
        )
    for index, block in enumerate(model.blocks):
        for layer in layers_of(block, KVLayer):
            layer._cache_scales = scales.get(index, (1.0, 1.0))


class CacheLocation(NamedTuple):
    table: int
    buffer: int | None
    """KV cache groups share one buffer, in which each has its own pages. None: a `MixedBuffer`."""


class CachePlan:
    """Layers of one sliding window form KV cache groups of one size, each with a page table.

    Any table can then use any page, so what a window frees serves longer or more requests.
    The plan covers the whole model, so that the stages of a pipeline schedule alike. Only the
    blocks of this stage get memory, and the layers of a draft `beside` it.
    """

    def __init__(
        self,
        model: CausalLM,
        dtype: torch.dtype,
        max_length: int,
        beside: nn.Module | None = None,
        page_size: int = GPU_PAGE,
    ) -> None:
        def window_of(layer: KVLayer | TokenCache) -> int | None:
            return layer.window if layer.window and layer.window < max_length else None

        self._dtype, self._page_size = dtype, page_size
        windows = {layer: window_of(layer) for layer in storing_layers(model)}
        draft = [] if beside is None else storing_layers(beside)
        tables, locations = _with_draft(windows, draft, dtype)
        named = {layer: window_of(layer) for layer in layers_of(model, TokenCache)}
        named |= dict.fromkeys([] if beside is None else layers_of(beside, TokenCache))
        self.windows, table_of = assign_tables(named, tables, MAX_TABLES)
        """Each table's window."""
        stage = getattr(model, "_stage", None) or range(len(model.blocks))
        foreign = {m for i, b in enumerate(model.blocks) if i not in stage for m in b.modules()}
        self._locations = {
            layer: place for layer, place in locations.items() if layer not in foreign
        }
        recurrent = layers_of(model, StateLayer) + (
            [] if beside is None else layers_of(beside, StateLayer)
        )
        self.stateful = bool(recurrent)
        self._recurrent = [layer for layer in recurrent if layer not in foreign]
        self.state_bytes = sum(state_bytes(layer, dtype) for layer in self._recurrent)
        """For each request."""
        mixed = {layer: at.table for layer, at in self._locations.items() if at.buffer is None}
        self._mixed = MixedBuffer(mixed)
        self._mixed_dtype = next((_held_as(layer, dtype) for layer in mixed), dtype)
        buffers = {at.buffer: layer for layer, at in self._locations.items() if layer not in mixed}
        self.slot_bytes = sum(token_bytes(layer, dtype) for layer in buffers.values())
        """For one token in one table."""
        self.slot_bytes += self._mixed.planes * self._mixed.width * self._mixed_dtype.itemsize
        own = {layer: table for layer, table in table_of.items() if layer not in foreign}
        self._named = TokenBuffer(own, page_size)
        self.slot_bytes += cdiv(self._named.planes * self._named.width * dtype.itemsize, page_size)

    def sizes(self, options: EngineOptions) -> tuple[int, int]:
        """The tokens that every layer has room for, and the number of state slots.

        They share `cache_fraction` of the GPU's free memory, and the states take at most half.
        """
        tokens, sequences, budget = options.cache_tokens, options.max_sequences, CPU_BYTES
        if options.device.type == "cuda":
            budget = int((free_bytes(options.device) or 0) * options.cache_fraction)
        states = 0
        if self.stateful:
            wanted = min(2 * sequences, tokens // 8 if tokens else 2 * sequences)
            states = max(2, min(wanted, budget // 2 // max(self.state_bytes, 1)))
        room = (budget - states * self.state_bytes) // max(self.slot_bytes * len(self.windows), 1)
        return tokens or max(1, min(room, sequences * options.max_length)), states

    def nbytes(self, slots: int, states: int) -> int:
        return slots * self.slot_bytes + states * self.state_bytes

    def allocate(self, slots: int, states: int, device: torch.device) -> dict[nn.Module, Any]:
        """Uninitialised: no backend reads a slot that was not written."""
        try:
            return dict(self._allocate(slots, states, device))
        except (RuntimeError, TypeError):  # TypeError: a size past 64 bits
            pass  # raised outside, so that no traceback holds on to the memory
        raise BadRequest(
            f"a KV cache of {slots // len(self.windows)} tokens needs "
            f"{self.nbytes(slots, states) / 1e9:.1f} GB, more than is free on {device}; "
            "pass a smaller cache_tokens"
        )

    def _allocate(
        self, slots: int, states: int, device: torch.device
    ) -> Iterator[tuple[nn.Module, Any]]:
        buffers: dict[int, list[Tensor]] = {}
        shape = self._mixed.planes, slots, self._mixed.width
        views = dict(self._mixed.views(torch.empty(shape, device=device, dtype=self._mixed_dtype)))
        for layer, (table, buffer) in self._locations.items():
            if buffer is not None and buffer not in buffers:
                dtype = _held_as(layer, self._dtype)
                tensors = [
                    torch.empty(heads, slots, size, device=device, dtype=dtype)
                    for heads, size in stored_shapes(layer)
                ]
                buffers[buffer] = keys_and_values(layer, tensors)
            keys, values = views[layer] if buffer is None else buffers[buffer]
            yield layer, LayerCache(keys, values, *layer._cache_scales or (1.0, 1.0), table)
        shape = self._named.planes, cdiv(slots, self._page_size), self._named.width
        yield from self._named.views(torch.empty(shape, device=device, dtype=self._dtype))
        for recurrent in self._recurrent:
            memory = [
                torch.empty(states, *shape, device=device, dtype=own or self._dtype)
                for shape, own in recurrent._states()
            ]
            yield recurrent, tuple(memory)


class KVCache:
    """The tensors themselves, by layer. They can be freed and allocated again."""

    def __init__(self, plan: CachePlan, slots: int, states: int, device: torch.device) -> None:
        self._plan, self._sizes, self._device = plan, (slots, states), device
        self.nbytes = plan.nbytes(slots, states)
        self.allocate()

    def allocate(self) -> None:
        with torch.inference_mode(False):
            self.layers = self._plan.allocate(*self._sizes, self._device)
        self.allocated = True

    def free(self) -> None:
        self.allocated, self.layers = False, {}


def _with_draft(
    windows: dict[KVLayer, int | None], draft: list[KVLayer], dtype: torch.dtype
) -> tuple[Sequence[int | None], dict[KVLayer, CacheLocation]]:
    """A small draft gets buffers of its own, though the pages of other tables lie idle in them.

    A large one is grouped with the target. If its KV differs in shape from that of a target with
    one shape, the windows then save no memory.
    """
    group = _grouped if len({layer._cached() for layer in windows}) < 2 else _grouped_by_shape
    tables, locations = group(windows)
    target, own = (sum(token_bytes(layer, dtype) for layer in kind) for kind in (windows, draft))
    if draft and (tables[0] is not None or 2 * (len(tables) - 1) * own > target):
        return group(windows | dict.fromkeys(draft))
    return tables, locations | {
        layer: CacheLocation(0, ~index) for index, layer in enumerate(draft)
    }


def _grouped_by_shape(
    windows: dict[KVLayer, int | None],
) -> tuple[Sequence[int | None], dict[KVLayer, CacheLocation]]:
    """As `_grouped`, for layers of several shapes. With one window, one table wastes nothing."""
    one_dtype = len({layer._cache_scales is None for layer in windows}) == 1
    plain = all(layer._cached()[1][1] for layer in windows)  # MLA has no values
    useful = one_dtype and plain and len(set(windows.values())) > 1
    if not useful or (found := group_by_shape(windows, MAX_TABLES)) is None:
        return _grouped(windows)
    return found[0], {layer: CacheLocation(table, None) for layer, table in found[1].items()}


def _grouped(
    windows: dict[KVLayer, int | None],
) -> tuple[Sequence[int | None], dict[KVLayer, CacheLocation]]:
    """Each table's window, and each layer's location."""
    kinds: dict[int | None, list[KVLayer]] = {}
    for layer, window in sorted(windows.items(), key=lambda item: item[1] is not None):
        kinds.setdefault(window, []).append(layer)
    forms = {(layer._cached(), layer._cache_scales is None) for layer in windows}
    if len(forms) != 1 or len(kinds) > MAX_TABLES:  # buffers cannot be shared
        widest = None if None in kinds else max(filter(None, kinds), default=None)
        kinds = {widest: list(windows)}

    def counts(buffers: int) -> list[int]:
        return [max(1, cdiv(len(layers), buffers)) for layers in kinds.values()]

    fitting = [n for n in range(len(windows) + 1, 0, -1) if sum(counts(n)) <= MAX_TABLES]
    tables: list[int | None] = []
    locations: dict[KVLayer, CacheLocation] = {}
    best = min(fitting, key=lambda buffers: buffers * sum(counts(buffers)))
    for (window, layers), count in zip(kinds.items(), counts(best), strict=True):
        for index, layer in enumerate(layers):  # neighbours share buffers, and so do stages
            locations[layer] = CacheLocation(len(tables) + index % count, index // count)
        tables += [window] * count
    return tables, locations


def _held_as(layer: KVLayer, dtype: torch.dtype) -> torch.dtype:
    return dtype if layer._cache_scales is None else torch.float8_e4m3fn
