"""Constrained decoding: which tokens may come next, as a bitmask for the sampler."""

from collections.abc import Sequence, Set
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """The sampler calls it on the host, while the device runs the forward pass."""

    def applies(self, length: int) -> bool:
        """Whether it may forbid any token after a sequence of this length."""

    def fill(self, tokens: Sequence[int], ahead: Sequence[int], bitmask: NDArray[np.int32]) -> None:
        """Clear the bit of each token that may not follow `tokens` and then `ahead`.

        Token t has bit t % 32 of word t // 32, and all bits start set. `tokens` begins with the
        prompt and only grows. `ahead` may be a draft's wrong guess. To fail the request, allow no
        token; never raise.
        """


class MinLength:
    """Forbids the end tokens until the sequence has `length` tokens."""

    def __init__(self, length: int, end_tokens: Set[int]) -> None:
        self._length, self._end_tokens = length, end_tokens

    def applies(self, length: int) -> bool:
        return length < self._length

    def fill(self, tokens: Sequence[int], ahead: Sequence[int], bitmask: NDArray[np.int32]) -> None:
        words = bitmask.view(np.uint32)
        for token in self._end_tokens:
            if 0 <= token < 32 * len(words):
                words[token // 32] &= ~np.uint32(1 << token % 32)
