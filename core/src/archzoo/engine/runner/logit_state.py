"""What bias, penalties and constraints need on the device, kept up to date from the host."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from archzoo.engine.constraints import Constraint, MaskRow
from archzoo.engine.sequence import NO_SLOT, SequenceState
from archzoo.kernels.batch import MAX_SEQUENCES
from archzoo.kernels.specs import LogitEdits, cdiv

_FIELDS = 6
"""The fields of `LogitEdits` that hold one word for each row."""


class EditedRow(NamedTuple):
    """A row of logits whose sequence has a bias, a penalty or a constraint."""

    row: int
    seq: SequenceState
    unread: Sequence[int]
    """The tokens between `seq.tokens` and the row's own, as indices into the samples."""


class LogitState:
    """Each running sequence has a slot in a table of token counts and in a table of biases.

    The tables count the tokens that the host has read. Those that it has yet to read, of an
    overlapped step or a draft, are counted by the kernel itself, so nothing is ever taken back.
    A table is allocated when a request first needs it.
    """

    def __init__(self, sampled: Tensor, slots: int, vocab: int, max_unread: int) -> None:
        self._device, self._slots, self._vocab = sampled.device, slots, vocab
        self._rows = sampled.new_zeros(_FIELDS + max_unread, MAX_SEQUENCES)
        count_slot, bias_slot, mask_row, *penalties = self._rows[:_FIELDS]
        repetition, presence, frequency = (field.view(torch.float32) for field in penalties)
        self.edits = LogitEdits(
            *(count_slot, bias_slot, mask_row, repetition, presence, frequency),
            unread=self._rows[_FIELDS:],
            sampled=sampled,
            counts=None,
            biases=None,
            bitmask=sampled.new_zeros(MAX_SEQUENCES, cdiv(vocab, 32)),
        )
        self.masked: list[EditedRow] = []
        """The rows whose bitmask `fill_bitmask` must make."""

    def send(self, rows: Sequence[EditedRow], masks: bool) -> None:
        """Queue the copies that bring the device up to date for one pass."""
        sequences = dict.fromkeys(row.seq for row in rows)
        self._open_slots([seq for seq in sequences if not seq.counted])
        self._count_generated([seq for seq in sequences if seq.penalized])
        for seq in sequences:
            seq.counted = len(seq.tokens)
        self.masked = [row for row in rows if masks and _is_constrained(row)]

        host = np.full(self._rows.shape, NO_SLOT, np.int32)
        at, seqs = [row.row for row in rows], [row.seq for row in rows]
        host[0, at] = [seq.sampler_slot if seq.penalized else NO_SLOT for seq in seqs]
        host[1, at] = [s.sampler_slot if s.request.sampling.logit_bias else NO_SLOT for s in seqs]
        host[2, [row.row for row in self.masked]] = range(len(self.masked))
        penalties = np.frombuffer(b"".join([seq.penalty_words for seq in seqs]), np.int32)
        host[3:_FIELDS, at] = penalties.reshape(-1, 3).T
        for row, _, unread in rows:
            for depth, index in enumerate(unread, _FIELDS):
                host[depth, row] = index
        self._rows.copy_(self._pinned(host), non_blocking=True)

    def fill_bitmask(self, sampled: Sequence[int]) -> None:
        """`sampled` is the host's copy of the samples."""
        bitmask = self.edits.bitmask[: len(self.masked)]
        pinned = torch.empty_like(bitmask, device="cpu", pin_memory=bitmask.is_cuda)
        host = pinned.numpy()
        host.fill(-1)
        kinds = defaultdict[type[Constraint], list[MaskRow]](list)
        for row, (_, seq, unread) in enumerate(self.masked):
            constraint, ahead = seq.request.constraint, [max(sampled[i], 0) for i in unread]
            assert constraint is not None
            kinds[type(constraint)].append(MaskRow(row, constraint, seq.tokens, ahead))
        for kind, rows in kinds.items():
            kind.fill(rows, host)
        bitmask.copy_(pinned, non_blocking=True)

    def _open_slots(self, sequences: list[SequenceState]) -> None:
        if penalized := [seq for seq in sequences if seq.penalized]:
            counts = self._cleared(self.edits.counts, penalized, torch.int32)
            self.edits = self.edits._replace(counts=counts)
            prompts = [seq.request.prompt[seq.request.placeholders :] for seq in penalized]
            cells, known = self._cells(penalized, prompts)
            counts.view(-1).index_fill_(0, self._upload(cells[known]), 1)
        if biased := [seq for seq in sequences if seq.request.sampling.logit_bias]:
            table = self._cleared(self.edits.biases, biased, torch.float32)
            self.edits = self.edits._replace(biases=table)
            biases = [seq.request.sampling.logit_bias for seq in biased]
            cells, known = self._cells(biased, [list(bias) for bias in biases])
            values = np.array([value for bias in biases for value in bias.values()], np.float32)
            table.view(-1).index_copy_(0, self._upload(cells[known]), self._upload(values[known]))

    def _count_generated(self, sequences: list[SequenceState]) -> None:
        cells = [
            seq.sampler_slot * self._vocab + token
            for seq in sequences
            for token in seq.tokens[max(seq.counted, seq.prompt_length) :]
        ]
        if cells and (counts := self.edits.counts) is not None:
            twos = counts.new_full((len(cells),), 2)
            counts.view(-1).index_add_(0, self._upload(np.array(cells, np.int64)), twos)

    def _cleared(
        self, table: Tensor | None, sequences: list[SequenceState], dtype: torch.dtype
    ) -> Tensor:
        if table is None:
            table = torch.empty(self._slots, self._vocab, dtype=dtype, device=self._device)
        slots = np.array([seq.sampler_slot for seq in sequences], np.int64)
        return table.index_fill_(0, self._upload(slots), 0)

    def _cells(
        self, sequences: list[SequenceState], tokens: Sequence[Sequence[int]]
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Flat indices into a table, and which are valid: the head may lack some input ids."""
        ids = np.concatenate([np.asarray(own, np.int64) for own in tokens])
        slots = np.repeat([seq.sampler_slot for seq in sequences], [len(own) for own in tokens])
        return slots.astype(np.int64) * self._vocab + ids, ids < self._vocab

    def _upload(self, values: NDArray[np.generic]) -> Tensor:
        return self._pinned(values).to(self._device, non_blocking=True)

    def _pinned(self, values: NDArray[np.generic]) -> Tensor:
        """Torch keeps pinned memory from reuse until the copy that reads it has run."""
        host = torch.from_numpy(values)
        return host.pin_memory() if self._device.type == "cuda" else host


def _is_constrained(row: EditedRow) -> bool:
    constraint = row.seq.request.constraint
    return constraint is not None and constraint.applies(len(row.seq.tokens) + len(row.unread))
