"""From a prompt's final hidden states to its embedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.errors import BadRequest

Layer = Callable[[Tensor], Tensor]


def _weighted_mean(rows: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + 1 + len(rows), device=rows.device)
    return (rows.float() * weights[:, None]).sum(0) / weights.sum()


MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "last": lambda rows, _: rows[-1].float(),
    "first": lambda rows, _: rows[0].float(),
    "max": lambda rows, _: rows.amax(0).float(),
    "mean": lambda rows, _: rows.mean(0, dtype=torch.float32),
    "mean_sqrt_len": lambda rows, _: rows.sum(0, dtype=torch.float32) / len(rows) ** 0.5,
    "weighted_mean": _weighted_mean,
}
"""Each takes rows [tokens, hidden] and the position of the first."""


def l2_normalize(vector: Tensor) -> Tensor:
    return F.normalize(vector, dim=0)


@dataclass(frozen=True)
class Pooler:
    """Joins the results of `modes`, and passes that vector through `layers`."""

    modes: Sequence[str]
    width: int
    """The size of the embedding."""
    layers: Sequence[Layer] = ()
    skip: int = 0
    """How many of a prompt's first tokens are left out."""

    @classmethod
    def named(cls, pooling: object, hidden: int) -> Self:
        if pooling not in ("last", "mean"):
            raise BadRequest(f"pooling={pooling!r:.40} is unknown; use 'last' or 'mean'")
        return cls([str(pooling)], hidden)

    def normalized(self) -> Self:
        return replace(self, layers=[*self.layers, l2_normalize])

    def first_row(self, length: int) -> int:
        """The position of the first token that is needed of a prompt."""
        return length - 1 if set(self.modes) == {"last"} else self.skip

    def __call__(self, rows: Tensor, start: int) -> Tensor:
        vector = torch.cat([MODES[mode](rows, start) for mode in self.modes])
        for layer in self.layers:
            vector = layer(vector)
        return vector
