"""A draft's reference."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property

import torch
from torch import Tensor

from archzoo_conformance.draft_target import TargetWeights
from archzoo_conformance.oracles.base import Oracle, Recorder
from archzoo_conformance.references import PlainDraft
from archzoo_conformance.scenarios import Tokens

PROPOSALS = 3
HiddenStates = Callable[[Sequence[int], torch.dtype], list[Tensor]]


class DraftOracle(Oracle):
    """The logits of one round's proposals.

    The target has produced the prompt of a `Tokens`, and the draft has proposed the rest.
    """

    def __init__(
        self,
        draft: PlainDraft,
        name: str,
        notes: list[str],
        states: HiddenStates | None = None,
        running: Callable[[torch.dtype], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Without `states`, the suite makes a target. `running` is entered for each round."""
        super().__init__()
        self._draft, self.name, self.notes, self._states = draft, name, notes, states
        self._running = running

    @cached_property
    def target(self) -> TargetWeights:
        return TargetWeights(*self._draft.target_sizes())

    def _compute(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        return self._pass(tokens, dtype)

    def _pass(self, tokens: Tokens, dtype: torch.dtype, recorder: Recorder | None = None) -> Tensor:
        draft = copy(self._draft)
        draft.dtype, hidden_states = dtype, self._states or self.target.hidden_states
        if self._states is None:
            draft.target_embedding = self.target.embedding.to(dtype)
        known = tokens.prompt or max(2, len(tokens.ids) - PROPOSALS + 1)
        states, rows = draft.read(hidden_states(tokens.ids[: known - 1], dtype)), []
        with self._running(dtype):
            for end in range(known, len(tokens.ids) + 1):
                h = draft.step(torch.tensor(tokens.ids[1:end]), states)[-1:]
                states = torch.cat([states, draft.carry(h)])
                rows.append(h)
            return draft.head(torch.cat(rows))
