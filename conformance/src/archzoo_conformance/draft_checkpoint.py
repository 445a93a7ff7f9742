"""A tiny checkpoint of a draft, which is judged by the logits that the engine proposes from."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from archzoo import Model, testing
from archzoo_conformance import random_weights, tolerance
from archzoo_conformance.comparison import Target
from archzoo_conformance.draft_target import TARGET
from archzoo_conformance.errors import Mismatch, Skip
from archzoo_conformance.oracles.draft import PROPOSALS, DraftOracle
from archzoo_conformance.oracles.mtp import mtp_oracle
from archzoo_conformance.references import PlainDraft
from archzoo_conformance.results import Result
from archzoo_conformance.router_ties import match_ties
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_NEW_TOKENS = 8
_Rounds = tuple[list[Tokens], list[Tensor]]
"""For each round, the tokens that it began with and proposed, and the logits of its proposals."""


class _Proposing(TinyCheckpoint):
    def _compare(self, target: Target, scenario: Scenario, trace: bool | None) -> Result:
        """Each sequence but its last tokens is a prompt, from which the engine goes on."""
        model, oracle, notes = self.load(target, scenario), self.oracle, list[str]()
        sequences, logits = rounds = _propose(model, scenario)
        measures, verdict, _ = tolerance.judge(logits, oracle, sequences, target.dtype)
        if target.dtype == torch.float32 and not tolerance.is_proof(verdict):
            again = partial(_propose, model, scenario)
            (sequences, logits), notes = match_ties(
                model, rounds, again, lambda found: tolerance.total_error(oracle, *found)
            )
            if notes:
                measures, verdict, _ = tolerance.judge(logits, oracle, sequences, target.dtype)
            errors = [
                tolerance.largest_errors(rows, oracle.logits(tokens))[0]
                for rows, tokens in zip(logits, sequences, strict=True)
            ]
            if not verdict.holds and max(errors) <= verdict.bound:
                notes.append("each round's first proposal is right: look at carry()")
        found: dict[str, Any] = {"measures": measures, "verdict": verdict, "notes": notes}
        return Result(status=verdict.status, reference=oracle.name, **found)


def _propose(model: Model, scenario: Scenario) -> _Rounds:
    """Every round of a request that runs alone, and the first of each in a batch."""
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
