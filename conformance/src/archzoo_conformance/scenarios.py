"""Ways to put tokens through a model, by its public interface alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo import Model, Sampling


class Tokens(NamedTuple):
    """One sequence. With a `prompt` length, the rest is decoded and forced token by token."""

    ids: tuple[int, ...]
    prompt: int | None = None

    @property
    def first(self) -> int:
        """The first position whose logits are seen."""
        return 0 if self.prompt is None else self.prompt - 1


@dataclass(frozen=True)
class Scenario:
    """Batches that run one after another. In each, all sequences are decoded or none is."""

    batches: list[list[Tokens]]
    max_batch_tokens: int | None = None
    cache_tokens: int | None = None
    deterministic: bool = False

    @property
    def sequences(self) -> list[Tokens]:
        return [tokens for batch in self.batches for tokens in batch]

    def run(self, model: Model) -> list[Tensor]:
        """For each sequence, its logits from position `first` on, on the CPU."""
        return [logits.cpu() for batch in self.batches for logits in _run(model, batch)]


def forcing(tokens: Tokens, seen: list[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor that keeps each step's logits and dictates the next token."""

    def force(history: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits[0].clone())
        forced = torch.full_like(logits, -torch.inf)
        forced[0, tokens.ids[history.shape[1] % len(tokens.ids)]] = 0
        return forced

    return force


def _run(model: Model, batch: list[Tokens]) -> list[Tensor]:
    if batch[0].prompt is None:
        return model.logits([tokens.ids for tokens in batch])
    seen: list[list[Tensor]] = [[] for _ in batch]
    sampling = [
        Sampling(
            max_new_tokens=len(tokens.ids) - tokens.first,
            ignore_eos=True,
            logits_processor=forcing(tokens, rows),
        )
        for tokens, rows in zip(batch, seen, strict=True)
    ]
    model.generate([tokens.ids[: tokens.prompt] for tokens in batch], sampling=sampling)
    return [torch.stack(rows) for rows in seen]
