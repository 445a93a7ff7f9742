"""A tiny checkpoint of a draft, which is judged by the logits that the engine proposes from."""

from typing import Any

import torch
from torch import Tensor

from archzoo import testing
from archzoo_conformance import random_weights, tolerance
from archzoo_conformance.comparison import Target
from archzoo_conformance.draft_target import TARGET
from archzoo_conformance.errors import Mismatch, Skip
from archzoo_conformance.oracles.draft import PROPOSALS, DraftOracle
from archzoo_conformance.oracles.mtp import mtp_oracle
from archzoo_conformance.references import PlainDraft
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_NEW_TOKENS = 8
_MANY = 8
"""From this many prompts on, only the first round of each is compared."""


class _Proposing(TinyCheckpoint):
    def compare(self, target: Target, scenario: Scenario, trace: bool | None = None) -> Result:
        """Each sequence but its last tokens is a prompt, from which the engine goes on."""
        model, sequences, logits = self.load(target, scenario), [], []
        new, kept = (_NEW_TOKENS, None) if len(scenario.sequences) < _MANY else (PROPOSALS + 2, 1)
        for tokens in scenario.sequences:
            prompt = tokens.ids[: max(2, len(tokens.ids) - _NEW_TOKENS)]
            with testing.draft_logits(model) as rounds:
                (answer,) = model.generate([prompt], new, ignore_eos=True)
            for known, rows in list(rounds.items())[:kept]:
                context = (*prompt, *answer.token_ids)[:known]
                sequences.append(Tokens((*context, *rows[:-1].argmax(-1).tolist()), known))
                logits.append(rows.cpu())
        if not logits:
            raise Mismatch("the engine proposed no token from the draft")
        measures, verdict, _ = tolerance.judge(logits, self.oracle, sequences, target.dtype)
        found: dict[str, Any] = {"measures": measures, "verdict": verdict}
        if not verdict.holds and target.dtype == torch.float32:
            errors = [
                tolerance.largest_errors(rows, self.oracle.logits(tokens))[0]
                for rows, tokens in zip(logits, sequences, strict=True)
            ]
            if max(errors) <= verdict.bound:
                found["notes"] = ["each round's first proposal is right: look at carry()"]
        return Result(status=verdict.status, reference=self.oracle.name, **found)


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
