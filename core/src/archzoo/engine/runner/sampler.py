"""From a batch's logits to its tokens: bias, penalties, bitmask, logits processors, sampling."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.engine.runner.logit_state import EditedRow, LogitState
from archzoo.engine.scheduler import Chunk
from archzoo.engine.sequence import SequenceState
from archzoo.errors import BadRequest
from archzoo.kernels.backend import Backend
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.reference.sampling import sampled_scores
from archzoo.kernels.specs import SamplingBatch
from archzoo.layers.causal_lm import CausalLM


class SamplerMode(NamedTuple):
    """Which of the sampler's parts a pass needs. A CUDA graph is captured for each mode."""

    truncates: bool
    edits: bool
    tables: tuple[bool, bool]
    """Whether the counts and the biases are allocated."""
    masks: bool
    processors: bool
    logprobs: bool
    processed: bool = False
    """Whether some log-probabilities are wanted after the edits, which are therefore kept."""

    @property
    def waits_for_host(self) -> bool:
        """Whether sampling cannot share a graph with the forward pass."""
        return self.masks or self.processors

    @property
    def keeps_logits(self) -> bool:
        return self.waits_for_host or self.logprobs


class Logprobs(NamedTuple):
    """On the host: each row's sampled token's, and the likeliest tokens with theirs."""

    sampled: Tensor
    top: Tensor
    top_ids: Tensor

    def best(self, row: int, k: int) -> dict[int, float]:
        pairs = zip(self.top_ids[row, :k].tolist(), self.top[row, :k].tolist(), strict=True)
        return {token: logprob for token, logprob in pairs if logprob != -torch.inf}


class Sampler:
    """Samples stay on the device, where the next pass reads them as its input."""

    def __init__(self, model: CausalLM, backend: Backend, slots: int, draft_passes: int) -> None:
        self._model, self._backend, self._slots = model, backend, slots
        self._passes = 1 + draft_passes
        size = self._passes * MAX_SEQUENCES
        self.sampled = torch.zeros(size, dtype=torch.int32, device=model._device)
        """A token for each row of the target's latest pass, and then for each draft pass."""
        self.free()

    def free(self) -> None:
        """Free the buffers that are as wide as the vocabulary. No graph may still use them."""
        self._state: LogitState | None = None
        self._logits: Tensor | None = None
        self._edited: Tensor | None = None

    def prepare(self, chunks: Sequence[Chunk]) -> SamplerMode:
        """Before a pass of the target model, send what its sampling needs."""
        mode = self._send(chunks, lambda _, chunk: _unread(chunk, 0))._replace(
            processors=has_processors(chunks),
            logprobs=any(chunk.seq.wants_logprobs for chunk in chunks),
        )
        size = MAX_SEQUENCES, self._model.head.outputs
        if mode.keeps_logits and self._logits is None:
            self._logits = self.sampled.new_empty(size, dtype=torch.float32)
        if mode.logprobs and any(chunk.seq.wants_processed for chunk in chunks):
            mode = mode._replace(processed=True)
            if self._edited is None:
                self._edited = self.sampled.new_empty(size, dtype=torch.float32)
        return mode

    def prepare_draft(self, chunks: Sequence[Chunk], shift: int, follows: bool) -> SamplerMode:
        """A draft gets the target's bias and penalties, so that the two agree as often.

        Its rows predict `shift` tokens further on. If it `follows` the target over the same rows,
        the target's own sample comes before each.
        """

        def unread(row: int, chunk: Chunk) -> list[int]:
            return [*_unread(chunk, 0), row] if follows else _unread(chunk, shift)

        return self._send(chunks, unread, masks=False)

    def sample(
        self, logits: Tensor, batch: SamplingBatch, mode: SamplerMode, offset: int = 0
    ) -> None:
        """Write tokens to `sampled`, from `offset` on. A graph can capture this."""
        self.draw(self.edited(logits, mode), batch, mode, offset)

    def edited(self, logits: Tensor, mode: SamplerMode) -> Tensor:
        if not mode.edits:
            return logits
        assert self._state is not None
        return self._backend.edit_logits(logits, self._state.edits)

    def draw(
        self, logits: Tensor, batch: SamplingBatch, mode: SamplerMode, offset: int = 0
    ) -> None:
        if mode.processed and self._edited is not None:
            self._edited[: len(logits)] = logits
        out = self.sampled[offset : offset + len(logits)]
        self._backend.sample(logits, batch, mode.truncates, out)

    def kept_logits(self, rows: int) -> Tensor:
        """The buffer in which a forward pass leaves its logits, for the modes that keep them."""
        assert self._logits is not None
        return self._logits[:rows]

    def start_bitmask(self) -> Callable[[], None]:
        """Call this before the forward pass is queued, and the result after it.

        The host then waits only for the earlier samples, and fills the masks while the pass runs.
        """
        state, sampled = self._state, self.sampled.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self.sampled.is_cuda else None

        def fill() -> None:
            assert state is not None
            if copied is not None:
                copied.synchronize()
            state.fill_bitmask(sampled.tolist())

        return fill

    def logprobs(
        self, chunks: Sequence[Chunk], batch: SamplingBatch, mode: SamplerMode
    ) -> Logprobs:
        """The copies to the host are only queued."""
        logits = self.kept_logits(len(chunks))
        tokens = self.sampled[: len(chunks), None].clamp(min=0).long()
        if mode.processed and self._edited is not None:
            scores = sampled_scores(self._edited[: len(chunks)], batch, mode.truncates, tokens)
            for row, (seq, *_) in enumerate(chunks):
                if seq.wants_logprobs and not seq.wants_processed:
                    scores[row] = logits[row]
            logits = scores
        every = log_softmax(logits)
        sampled = every.gather(1, tokens)[:, 0]
        top = every.topk(max(chunk.seq.request.sampling.top_logprobs for chunk in chunks))
        return Logprobs(*(x.to("cpu", non_blocking=True) for x in (sampled, *top)))

    def _send(
        self, chunks: Sequence[Chunk], unread: Callable[[int, Chunk], list[int]], masks: bool = True
    ) -> SamplerMode:
        truncates = any(chunk.seq.truncates for chunk in chunks)
        rows = [
            EditedRow(row, chunk.seq, unread(row, chunk))
            for row, chunk in enumerate(chunks)
            if chunk.seq.edits_logits and chunk.last
        ]
        if not rows:
            return SamplerMode(truncates, False, (False, False), False, False, False)
        if self._state is None:
            vocab = self._model.head.outputs
            self._state = LogitState(self.sampled, self._slots, vocab, self._passes)
        state = self._state
        state.send(rows, masks)
        tables = state.edits.counts is not None, state.edits.biases is not None
        return SamplerMode(truncates, True, tables, bool(state.masked), False, False)


def has_processors(chunks: Sequence[Chunk]) -> bool:
    return any(chunk.seq.needs_sync and chunk.seq.request.processors for chunk in chunks)


def apply_processors(logits: Tensor, chunks: Sequence[Chunk]) -> None:
    """Run the users' logits processors, each on its own row and in place."""
    for row, (seq, _, _, last) in zip(logits, chunks, strict=False):
        if last and seq.request.processors and not seq.done:
            try:
                _process(row, seq)
            except Exception as error:  # the user's code: it fails its own request alone
                seq.fail(error)


def log_softmax(logits: Tensor) -> Tensor:
    """The same bits wherever a row lies: a GPU's order of summation depends on alignment."""
    vocab = logits.shape[-1]
    if vocab % 16:
        logits = F.pad(logits, (0, -vocab % 16), value=-torch.inf)
    return logits.log_softmax(-1)[:, :vocab]


def _process(logits: Tensor, seq: SequenceState) -> None:
    tokens = torch.frombuffer(seq.tokens[:], dtype=torch.int32).to(logits.device, torch.int64)
    forbidden = logits.isneginf() if seq.request.constraint else None
    for processor in seq.request.processors:
        edited = processor(tokens[None, seq.request.placeholders :], logits[None].clone())
        if not isinstance(edited, Tensor) or edited.numel() != len(logits):
            found = list(edited.shape) if isinstance(edited, Tensor) else type(edited).__name__
            raise BadRequest(f"logits_processor must return [1, {len(logits)}] logits, not {found}")
        logits.copy_(edited.reshape(-1))
    if forbidden is not None:  # a processor cannot lift a constraint
        logits.masked_fill_(forbidden, -torch.inf)


def _unread(chunk: Chunk, shift: int) -> list[int]:
    return chunk.seq.unread[: max(chunk.end + shift - len(chunk.seq.tokens), 0)]
