"""One sequence on its way through the engine."""

import hashlib
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Literal, NamedTuple

from torch import Tensor

from archzoo.engine.sampling import Sampling
from archzoo.layers.stream import Stream

_FLOAT32 = 1e-20, 1e30
"""Positive settings are held to this range, which survives fp32 arithmetic on logits."""
NO_STATE = -1

HiddenHook = Callable[[int, Stream], Tensor]
"""From a first position and a copy of the stream's rows, to the rows that take their place."""


class RowConsumer(NamedTuple):
    """`take` is handed results for every position from `first` on, as (position, rows).

    Rows come in order, but begin again if the request is set aside.
    """

    kind: Literal["normed", "logits", "fp32 logits"]
    take: Callable[[int, Tensor], None]
    first: int = 0


class Request:
    """A prompt, the tokens generated so far, and the scheduler's bookkeeping.

    `hooks` see the stream as it enters the blocks that they are listed under. With `blocks`, only
    those run, and nothing is generated. `watcher` sees each new token, and ends the request by
    returning True.
    """

    def __init__(
        self,
        prompt: "array[int]",
        sampling: Sampling,
        *,
        limit: int,
        end_tokens: Set[int] = frozenset(),
        seed: tuple[int, int] = (0, 0),
        consumer: RowConsumer | None = None,
        hooks: Mapping[int, Sequence[HiddenHook]] | None = None,
        blocks: range | None = None,
    ) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.placeholders = 0
        """Leading tokens that only hold the place of input vectors."""
        self.sampling = sampling
        self.limit = limit
        """The length at which generation ends."""
        self.end_tokens = end_tokens
        self.consumer, self.hooks, self.blocks = consumer, hooks or {}, blocks
        self.skips_prefix_cache = bool(hooks) or blocks is not None
        """Whether its keys may be other than its tokens give, which bars the prefix cache."""
        self.eager = self.skips_prefix_cache or consumer is not None
        self.watcher: Callable[[int], bool] | None = None
        self.edits_logits = sampling._edits_logits()
        self.wants_logprobs = sampling.logprobs or sampling.top_logprobs > 0
        self.needs_sync = self.edits_logits or (self.skips_prefix_cache and self.generates)
        """Whether each step must be read before the next is planned."""
        self.truncates = sampling._truncates()
        self.draw = _pack_draw(sampling, seed)
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.drafted = self.accepted = 0
        """Tokens that a draft proposed, and those of them that were kept."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.error: Exception | None = None
        self.done = False
        """Finished, failed or cancelled. Any thread may set it; the scheduler then lets go."""

        self.queue_order = 0
        """Its place in the queue."""
        self.pending_row: int | None = None
        """Where the newest token lies among a queued step's samples, until the host reads it."""
        self.rotary_length = len(prompt)
        """The prompt length that length-dependent rotary goes by."""
        self.page_keys: list[bytes] = []
        self.forget()

    def forget(self) -> None:
        """Hold nothing in the cache."""
        self.computed = 0
        """Tokens whose keys are in the cache, or will be once the queued steps have run."""
        self.tables: list[array[int]] = []
        """Its pages, for each group of layers."""
        self.dropped: list[int] = []
        """For each table, the leading pages that its window has left."""
        self.published = 0
        """Leading pages that have been offered to the prefix cache."""
        self.state = NO_STATE
        """Its own slot for recurrent state."""
        self.state_in = self.state_out = NO_STATE
        """The slots that its latest chunk reads and writes."""
        self.answer_state = b""
        """The key of the last state that was saved past its prompt."""
        self.saves: tuple[int, ...] = ()
        """Positions at which a chunk must end, so that the state there is saved."""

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
    """Six fields of `SamplingBatch`, as 32-bit words. `seed` is (the seed, which sample)."""
    low, high = _FLOAT32
    temperature = min(max(sampling.temperature, low), high) if sampling.temperature else 0.0
    top_k, top_p = min(sampling.top_k, 2**31 - 1), max(sampling.top_p, low)
    noise = hashlib.blake2b(repr(seed).encode(), digest_size=8).digest()
    return struct.pack("=fiff", temperature, top_k, top_p, sampling.min_p) + noise
