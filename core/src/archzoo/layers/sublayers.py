"""Finding a block's attention and MLP from its structure, so that plugins need not name them."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from archzoo.errors import Unsupported
from archzoo.layers.linear import RowLinear
from archzoo.layers.moe import Experts
from archzoo.layers.stateful import StatefulLayer

SUBLAYERS = "attention", "mlp"
M = TypeVar("M", bound=nn.Module)


def within(module: nn.Module, kind: type[M]) -> list[M]:
    return [inner for inner in module.modules() if isinstance(inner, kind)]


def check_unshared(blocks: Iterable[nn.Module], modules: Iterable[nn.Module], part: str) -> None:
    """A hook or probe on a module cannot tell which block has called it."""
    uses = Counter(module for block in blocks for module in block.modules())
    if count := next((uses[module] for module in modules if uses[module] > 1), 0):
        raise Unsupported(f"{count} blocks share this {part}, so one block's cannot be reached")


def sublayer(block: nn.Module, part: str) -> list[nn.Module]:
    """The children whose outputs add up to a part, as routed and shared experts do.

    A recurrent layer counts as attention.
    """
    if any(isinstance(child, RowLinear) for child in block.children()):
        raise Unsupported(
            f"{type(block).__name__} holds a last projection itself, so its {part} is no module "
            "whose output can be reached; edit the stream between blocks instead"
        )
    return [
        child
        for child in block.children()
        if any(isinstance(inner, RowLinear | Experts) for inner in child.modules())
        and bool(within(child, StatefulLayer)) == (part == "attention")
    ]
