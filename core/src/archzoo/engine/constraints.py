"""Constrained decoding: which tokens may come next, as a bitmask for the sampler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bitmask = NDArray[np.int32]
"""Token t has bit t % 32 of word t // 32."""


class MaskRow(NamedTuple):
    """One row of the bitmask, for the token that follows `tokens` and then `ahead`."""

    row: int
    constraint: Any
    tokens: Sequence[int]
    """It begins with the prompt, and only grows."""
    ahead: Sequence[int]
    """It may be a draft's wrong guess."""


class Constraint(ABC):
    """The sampler calls it on the host, while the device runs the forward pass."""

    error: Exception | None = None
    """Why it last allowed no token."""
    fingerprint = 0
    """Ranks compare it, for what the sampling options do not say."""

    @abstractmethod
    def applies(self, length: int) -> bool:
        """Whether it may forbid any token after a sequence of this length."""

    @staticmethod
    @abstractmethod
    def fill(rows: Sequence[MaskRow], bitmask: Bitmask) -> None:
        """Clear the bits of the forbidden tokens, in all the rows of this class of constraint.

        All bits start set. To fail a request, allow no token; never raise.
        """

    def release(self) -> None:  # noqa: B027
        """Free its state, as its request is over."""


class MinLength(Constraint):
    """Forbids the end tokens until the sequence has `length` tokens."""

    def __init__(self, length: int, end_tokens: Set[int]) -> None:
        self._length, self._end_tokens = length, end_tokens

    def applies(self, length: int) -> bool:
        return length < self._length

    @staticmethod
    def fill(rows: Sequence[MaskRow], bitmask: Bitmask) -> None:
        for row in rows:
            set_bits(bitmask[row.row], row.constraint._end_tokens, False)


def set_bits(mask: Bitmask, tokens: Iterable[int], allowed: bool) -> None:
    words = mask.view(np.uint32)
    for token in tokens:
        if 0 <= token < 32 * len(words):
            bit = np.uint32(1 << token % 32)
            words[token // 32] = words[token // 32] | bit if allowed else words[token // 32] & ~bit
