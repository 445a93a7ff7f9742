"""The engine's own state for each request, and for each caller."""

import struct
from array import array

from archzoo.engine.kv_cache.routed_experts import ExpertIds, RoutedExperts
from archzoo.engine.request import FinishReason, Output, Request
from archzoo.engine.sampling import Sampling

NO_SLOT = -1
_TINY, _HUGE = 1e-20, 1e30
"""Sampling options are clamped to this range, which survives fp32 arithmetic on logits."""


class Client:
    """One call's requests. The scheduler shares rows and pages fairly between clients."""

    def __init__(self) -> None:
        self.number = 0
        """Given when it first adds requests, and the same on every rank."""
        self.sequences: dict[int, SequenceState] = {}
        """By request id, those whose last output has yet to be taken."""
        self.updated: dict[SequenceState, None] = {}
        """Those that have an output."""
        self.running = 0
        """How many of its sequences the scheduler runs."""

    def take_outputs(self) -> list[Output]:
        updated, self.updated = self.updated, {}
        outputs = [seq.take_output() for seq in updated if seq.request.id in self.sequences]
        for output in outputs:
            if output.finish_reason or output.error:
                self.sequences.pop(output.id, None)  # another thread may have aborted it
        return outputs


class SequenceState:
    """A request's tokens so far, and what it holds of the KV cache."""

    def __init__(self, request: Request, client: Client) -> None:
        self.request, self.client = request, client
        sampling = request.sampling
        self.tokens = array("i", request.prompt)
        self.prompt_length = len(request.prompt)
        self.limit = self.prompt_length + request.max_new_tokens
        """The length at which generation ends."""

        self.adapter_id = 0 if request.adapter is None else request.adapter.id
        self.generates = request.max_new_tokens > 0
        self.skips_prefix_cache = (
            bool(request.hooks or request.probes) or request.blocks is not None
        )
        """Hooks may make its KV differ from what its tokens give."""
        self.eager = self.skips_prefix_cache or request.consumer is not None
        """Whether host code runs inside its steps, so that none is a single CUDA graph."""
        self.needs_sync = bool(request.processors) or (self.skips_prefix_cache and self.generates)
        """User code must see each token before the next step, so steps cannot overlap."""
        self.wants_logprobs = sampling.logprobs or sampling.top_logprobs > 0
        self.wants_processed = self.wants_logprobs and sampling.logprobs_mode == "processed"
        self.truncates = sampling._truncates()
        self.penalized = sampling._penalizes()
        self.edits_logits = bool(self.penalized or sampling.logit_bias or request.constraint)
        self.sampling_words = _sampling_words(sampling) + request.seed
        self.penalty_words = _penalty_words(sampling)

        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.routing: RoutedExperts | None = None
        """From its latest admission, if it reports its experts."""
        self.routed_experts: list[ExpertIds] = []
        """Those since the last output. They reach up to `routed_length`."""
        self.routed_length = 0
        self.drafted = self.accepted = 0
        """Since the last output: tokens that a draft proposed, and those that were kept."""
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.done = False
        """Finished, failed or aborted. Any thread may set it; the scheduler frees its pages."""
        self._reported = 0

        self.unread: list[int] = []
        """Its next tokens, which the host has yet to read, as indices into `Sampler.sampled`."""
        self.rope_length = request.rope_length or self.prompt_length
        self.page_hashes: list[bytes] = []
        self.admitted_length = 0
        """Its length when it was last admitted; 0 until the first time."""
        self.clear_cache_state()

    def clear_cache_state(self) -> None:
        self.computed = 0
        """Tokens whose KV is in the cache, or will be once the queued steps have run."""
        self.tables: list[array[int]] = []
        """Its page table for each KV cache group."""
        self.dropped: list[int] = []
        """For each table, the leading pages that its sliding window has left."""
        self.published = 0
        """Leading pages that have been offered to the prefix cache."""
        self.backlog: list[int] = []
        """Its latest computed tokens that a draft has yet to run, as rows of the whole backlog."""
        self.sampler_slot = NO_SLOT
        self.counted = 0
        """Leading tokens that the sampler's slot has counted."""
        self.state = NO_SLOT
        """Its own slot for recurrent state."""
        self.state_in = self.state_out = NO_SLOT
        """The slots that its latest chunk reads and writes."""
        self.state_chain: list[int] = []
        """During a round, the slot that takes the state after each proposal."""
        self.answer_state = b""
        """The hash of the last state that was saved past its prompt."""
        self.saves: tuple[int, ...] = ()
        """Positions at which a chunk must end, so that the state there is saved."""

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.unread)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def append(self, token: int) -> None:
        if self.request.streams:
            self.client.updated[self] = None
        self.tokens.append(token)
        self._finish_if_ended()

    def finish(self, reason: FinishReason) -> None:
        self.client.updated[self] = None
        self.finish_reason, self.done = reason, True

    def fail(self, error: Exception) -> None:
        self.client.updated[self] = None
        self.error, self.done = error, True

    def rewind(self) -> None:
        """Keep only the tokens. Ctrl-C may have cut the bookkeeping of the last one short."""
        del self.logprobs[self.generated :], self.top_logprobs[self.generated :]
        self.unread = []
        self.clear_cache_state()
        if self.generated:
            self._finish_if_ended()

    def take_output(self) -> Output:
        first, self._reported = self._reported, self.generated
        counts, self.drafted, self.accepted = (self.drafted, self.accepted), 0, 0
        routed, self.routed_experts = self.routed_experts, []
        return Output(
            self.request.id,
            self.tokens[self.prompt_length + first :].tolist(),
            self.logprobs[first:],
            self.top_logprobs[first:],
            routed,
            *counts,
            self.finish_reason,
            self.error,
        )

    def _finish_if_ended(self) -> None:
        if self.tokens[-1] in self.request.end_tokens:
            self.finish("stop")
        elif len(self.tokens) >= self.limit:
            self.finish("length")


def _sampling_words(sampling: Sampling) -> bytes:
    """The first four fields of `SamplingBatch`, as 32-bit words."""
    temperature = _clamp(sampling.temperature, _TINY) if sampling.temperature else 0.0
    top_k, top_p = min(sampling.top_k, 2**31 - 1), _clamp(sampling.top_p, _TINY)
    return struct.pack("=fiff", temperature, top_k, top_p, sampling.min_p)


def _penalty_words(sampling: Sampling) -> bytes:
    """The three penalties of `LogitEdits`."""
    return struct.pack(
        "=fff",
        _clamp(sampling.repetition_penalty, _TINY),
        _clamp(sampling.presence_penalty, -_HUGE),
        _clamp(sampling.frequency_penalty, -_HUGE),
    )


def _clamp(value: float, low: float) -> float:
    return min(max(value, low), _HUGE)
