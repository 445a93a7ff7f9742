"""One buffer for KV cache groups whose layers differ in KV heads or head size.

The buffer is [planes, slots, width], as wide as the largest head. A layer's keys take one plane
for each KV head, and so do its values. Smaller heads lie side by side in a plane, and so do
a key and a value of different sizes. A slot is the same memory in every group, so any group can
use any page.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import inf

from torch import Tensor

from archzoo.kernels.specs import cdiv
from archzoo.layers.stateful import KVLayer

Shapes = tuple[tuple[int, int], ...]


def stored_shapes(layer: KVLayer) -> Shapes:
    """Each tensor's heads and size. Keys and values of two sizes share one, and so its strides."""
    (heads, key_size), (_, value_size) = shapes = layer._cached()
    return shapes if value_size in (0, key_size) else ((heads, key_size + value_size),)


def keys_and_values(layer: KVLayer, stored: list[Tensor]) -> list[Tensor]:
    """From a tensor [heads, slots, size] for each of `stored_shapes`."""
    sizes = [size for _, size in layer._cached()]
    return stored if len(stored) == 2 else list(stored[0].split(sizes, 2))


def group_by_shape(
    windows: Mapping[KVLayer, int | None], max_tables: int
) -> tuple[list[int | None], dict[KVLayer, int]] | None:
    """Each table's window and each layer's table, or None if too many layers differ.

    A page is as large as the largest table needs. This takes the least waste in a short request,
    which fills all tables, plus that in a long one, which fills only those of the widest window.
    """
    kinds: dict[tuple[int | None, Shapes], list[KVLayer]] = {}
    for layer, window in sorted(windows.items(), key=lambda item: item[1] is not None):
        kinds.setdefault((window, stored_shapes(layer)), []).append(layer)
    width = max(shapes[0][1] for _, shapes in kinds)
    needs = [  # of each kind, in 1, 2, ... tables
        [_planes(cdiv(len(layers), n), shapes, width) for n in range(1, max_tables + 1)]
        for (_, shapes), layers in kinds.items()
    ]
    widest = max((window for window, _ in kinds), key=lambda window: window or inf)
    uses = [range(len(kinds)), [k for k, (window, _) in enumerate(kinds) if window == widest]]
    options = []
    for planes in {planes for need in needs for planes in need}:
        counts = [1 + sum(own > planes for own in need) for need in needs]
        waste = (
            planes * sum(counts[k] for k in use) / sum(needs[k][0] for k in use) for use in uses
        )
        if sum(counts) <= max_tables:
            options.append((sum(waste), sum(counts), counts))
    if not options:
        return None
    tables: list[int | None] = []
    table_of: dict[KVLayer, int] = {}
    for ((window, _), layers), count in zip(kinds.items(), min(options)[2], strict=True):
        table_of |= {layer: len(tables) + index % count for index, layer in enumerate(layers)}
        tables += [window] * count
    return tables, table_of


class MixedBuffer:
    """The places of one PP stage's layers. The layers of a table have one shape."""

    def __init__(self, table_of: Mapping[KVLayer, int]) -> None:
        self._table_of = table_of
        self.width = max((stored_shapes(layer)[0][1] for layer in table_of), default=0)
        sizes = Counter((table, stored_shapes(layer)) for layer, table in table_of.items())
        needs = (_planes(count, shapes, self.width) for (_, shapes), count in sizes.items())
        self.planes = max(needs, default=0)

    def views(self, buffer: Tensor) -> Iterator[tuple[KVLayer, list[Tensor]]]:
        """Each layer's keys and values."""
        taken: Counter[int] = Counter()
        for layer, table in self._table_of.items():
            views = []
            for heads, size in stored_shapes(layer):
                row, column = divmod(taken[table], self.width // size)
                views.append(buffer.narrow(0, row * heads, heads).narrow(2, column * size, size))
                taken[table] += 1
            yield layer, keys_and_values(layer, views)


def _planes(layers: int, shapes: Shapes, width: int) -> int:
    heads, size = shapes[0]
    return cdiv(len(shapes) * layers, width // size) * heads
