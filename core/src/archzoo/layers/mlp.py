"""Plain and gated feed-forward layers."""

from archzoo.layers.activation import Activation
from archzoo.layers.linear import ColumnLinear, RowLinear
from archzoo.layers.module import Module
from archzoo.layers.parallel.partition import uneven
from archzoo.layers.stream import Stream


class MLP(Module):
    """`down(act(up(x)))`. Map `up` and `down`."""

    def __init__(self, hidden: int, width: int, *, act: str = "gelu", bias: bool = False) -> None:
        super().__init__()
        self.up = ColumnLinear(hidden, width, bias=bias, act=act)
        self.down = RowLinear(width, hidden, bias=bias)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.up(x))

    def _uneven(self, ranks: int) -> str | None:
        return uneven(self.down.inputs, "feed-forward units", ranks)


class GatedMLP(Module):
    """`down(act(gate(x)) * up(x))`. Map `gate`, `up` and `down`."""

    def __init__(
        self, hidden: int, width: int, *, act: str | Activation = "silu", bias: bool = False
    ) -> None:
        super().__init__()
        parts = {"gate": width, "up": width}
        self.gate_up = ColumnLinear(hidden, parts, bias=bias, act=act, gated=True)
        self.down = RowLinear(width, hidden, bias=bias)

    def forward(self, x: Stream) -> Stream:
        return self.down(self.gate_up(x))

    def _uneven(self, ranks: int) -> str | None:
        return uneven(self.down.inputs, "feed-forward units", ranks)
