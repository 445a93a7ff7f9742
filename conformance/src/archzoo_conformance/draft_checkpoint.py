"""A tiny checkpoint of a draft, which is judged by the logits that the engine proposes from."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from archzoo import Model, testing
from archzoo_conformance import random_weights, tolerance
from archzoo_conformance.comparison import Logits, Target, judged_despite_ties
from archzoo_conformance.draft_target import TARGET
from archzoo_conformance.errors import Mismatch, Skip
from archzoo_conformance.oracles.draft import PROPOSALS, DraftOracle
from archzoo_conformance.oracles.mtp import mtp_oracle
from archzoo_conformance.references import PlainDraft
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_NEW_TOKENS = 8


class _Proposing(TinyCheckpoint):
    def _compare(self, target: Target, scenario: Scenario, trace: bool | None) -> Result:
        """Each sequence but its last tokens is a prompt, from which the engine goes on."""
        model, oracle = self.load(target, scenario), self.oracle
        propose = partial(_propose, model, scenario)
        result, (sequences, logits) = judged_despite_ties(model, oracle, propose(), propose)
        result.by_position = None  # a round has too few
        if target.dtype == torch.float32 and result.verdict and not result.verdict.holds:
            errors = [
                tolerance.largest_errors(rows, oracle.logits(tokens))[0]
                for rows, tokens in zip(logits, sequences, strict=True)
            ]
            if max(errors) <= result.verdict.bound:
                result.notes.append("each round's first proposal is right: look at carry()")
        return result


def _propose(model: Model, scenario: Scenario) -> Logits:
    """Every round of a request that runs alone, and the first of each in a batch.

    A round's sequence is the tokens that it began with and proposed.
    """
    sequences, logits = [], []
    for batch in scenario.batches:
        prompts = [tokens.ids[: max(2, len(tokens.ids) - _NEW_TOKENS)] for tokens in batch]
        new = _NEW_TOKENS + len(batch) - 1  # no round begins until the last prompt is through
        with testing.draft_logits(model, first_only=len(batch) > 1) as rounds:
            model.generate(prompts, new, ignore_eos=True)
        for context, rows in rounds.items():
            sequences.append(Tokens((*context, *rows[:-1].argmax(-1).tolist()), len(context)))
            logits.append(rows.cpu())
    if not logits:
        raise Mismatch("the engine proposed no token from the draft")
    return sequences, logits


class DraftCheckpoint(_Proposing):
    @property
    def is_native(self) -> bool:
        if not isinstance(self.architecture.reference, str):
            raise Skip("the draft names no reference")
        if not isinstance(self.reference.given, PlainDraft):
            raise Mismatch("a draft's reference must be a PlainDraft")
        return False

    def options(self, target: Target, scenario: Scenario) -> dict[str, Any]:
        assert isinstance(self.oracle, DraftOracle)
        if not (folder := self.folder / "target").exists():
            self.oracle.target.save(folder)
        own = {"source": folder, "plugin": TARGET, "draft": self.folder, "draft_tokens": PROPOSALS}
        return super().options(target, scenario) | own

    def _stored(self) -> dict[str, Tensor]:
        given = self.reference.given
        return self.tensors | dict(given.extra_tensors() if isinstance(given, PlainDraft) else {})


class MtpCheckpoint(_Proposing):
    """A family's checkpoint with its MTP layer."""

    @classmethod
    def of(cls, tiny: TinyCheckpoint) -> "MtpCheckpoint":
        layer = random_weights.weights(testing.MtpBlueprint.beside(tiny.plan), tiny.seed)
        made = cls(tiny.architecture, tiny.config, tiny.seed, tiny.tensors | layer)
        made.oracle = mtp_oracle(tiny.architecture, tiny.raw, made.tensors, tiny.oracle)
        return made

    def options(self, target: Target, scenario: Scenario) -> dict[str, Any]:
        return super().options(target, scenario) | {"draft": "mtp", "draft_tokens": PROPOSALS}
