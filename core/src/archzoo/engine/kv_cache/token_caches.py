"""The memory of `TokenCache` layers: one buffer [planes, pages, width] beside the KV cache.

A layer has the same columns of one plane in every page. The layers of each page table are packed
on their own, so any table can use any page.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from archzoo.kernels.specs import cdiv
from archzoo.layers.paged import PagedMemory, TokenCache

_ALIGN = 16
"""In values, so that loads are vectorised."""


def assign_tables(
    windows: Mapping[TokenCache, int | None], tables: Sequence[int | None], max_tables: int
) -> tuple[list[int | None], dict[TokenCache, int]]:
    """Every table's window, the given ones first, and each layer's table.

    A window that no table has yet gets several, so that its layers do not make every page large.
    """
    tables, kinds = list(tables), defaultdict[int | None, list[TokenCache]](list)
    for layer, window in windows.items():
        kinds[window].append(layer)
    values = {window: sum(c.width / c.every for c in kinds[window]) for window in kinds}
    table_of: dict[TokenCache, int] = {}
    for window, layers in kinds.items():
        if window not in tables:
            wanted = round(values[window] / values.get(None, values[window]))
            tables += [window] * max(1, min(wanted, len(layers), max_tables - len(tables)))
        own = [table for table, other in enumerate(tables) if other == window]
        table_of |= {layer: own[index % len(own)] for index, layer in enumerate(layers)}
    return tables, table_of


class TokenBuffer:
    """The places of one PP stage's layers."""

    def __init__(self, table_of: Mapping[TokenCache, int], page_size: int) -> None:
        self._table_of, self._page_size = table_of, page_size
        sizes = {
            layer: cdiv(cdiv(page_size, layer.every) * layer.width, _ALIGN) * _ALIGN
            for layer in table_of
        }
        self.width = max(sizes.values(), default=0)
        self._places: dict[TokenCache, tuple[int, int]] = {}
        filled = defaultdict[int, list[int]](list)
        for layer in sorted(sizes, key=sizes.__getitem__, reverse=True):  # first fit, decreasing
            planes, size = filled[table_of[layer]], sizes[layer]
            plane = next((i for i, used in enumerate(planes) if used + size <= self.width), None)
            if plane is None:
                plane = len(planes)
                planes.append(0)
            self._places[layer] = plane, planes[plane]
            planes[plane] += size
        self.planes = max(map(len, filled.values()), default=0)

    def views(self, buffer: Tensor) -> Iterator[tuple[TokenCache, PagedMemory]]:
        for layer, (plane, column) in self._places.items():
            shape = cdiv(self._page_size, layer.every), layer.width
            pool = buffer[plane].narrow(1, column, shape[0] * shape[1]).unflatten(1, shape)
            yield layer, PagedMemory(pool, self._table_of[layer])
