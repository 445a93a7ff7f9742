"""One sequence on its way through the engine."""

import hashlib
import struct
from array import array
from collections.abc import Callable, Set
from typing import Literal

from archzoo.engine.sampling import Sampling
from archzoo.layers.stream import Stream

_FLOAT32 = 1e-20, 1e30
"""Positive settings are held to this range, which survives fp32 arithmetic on logits."""


class Request:
    """A prompt, the tokens generated so far, and the scheduler's bookkeeping.

    `reader` is handed the stream before the final norm for every prompt token, chunk by chunk, as
    (first position, rows). `watcher` sees each new token, and ends the request by returning True.
    """

    def __init__(
        self,
        prompt: "array[int]",
        sampling: Sampling,
        *,
        limit: int,
        end_tokens: Set[int] = frozenset(),
        seed: tuple[int, int] = (0, 0),
        reader: Callable[[int, Stream], None] | None = None,
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.limit = limit
        """The length at which generation ends."""
        self.end_tokens = end_tokens
        self.reader = reader
        self.watcher: Callable[[int], bool] | None = None
        self.edits_logits = sampling._edits_logits()
        self.truncates = sampling._truncates()
        self.draw = _pack_draw(sampling, seed)
        self.logprobs: list[float] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: Exception | None = None
        self.done = False
        """Finished, failed or cancelled. Any thread may set it; the scheduler then lets go."""

        self.computed = 0
        """Tokens whose keys are in the cache, or will be once the queued steps have run."""
        self.pending_row: int | None = None
        """Where the newest token lies among a queued step's samples, until the host reads it."""
        self.rotary_length = len(prompt)
        """The prompt length that length-dependent rotary goes by."""
        self.pages = array("i")
        self.page_keys: list[bytes] = []
        self.published = 0
        """Leading pages that have been offered to the prefix cache."""

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def generates(self) -> bool:
        return self.limit > self.prompt_length

    def accept(self, token: int) -> None:
        """Ctrl-C in another call may land here; the token is then sampled and offered again."""
        stops = token in self.end_tokens or (self.watcher is not None and self.watcher(token))
        self.tokens.append(token)
        if stops or len(self.tokens) >= self.limit:
            self.finish_reason, self.done = "stop" if stops else "length", True

    def finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        self.done = True

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True


def _pack_draw(sampling: Sampling, seed: tuple[int, int]) -> bytes:
    """The first six fields of `Draw`, as 32-bit words. `seed` is (the seed, which sample)."""
    low, high = _FLOAT32
    temperature = min(max(sampling.temperature, low), high) if sampling.temperature else 0.0
    top_k, top_p = min(sampling.top_k, 2**31 - 1), max(sampling.top_p, low)
    noise = hashlib.blake2b(repr(seed).encode(), digest_size=8).digest()
    return struct.pack("=fiff", temperature, top_k, top_p, sampling.min_p) + noise
