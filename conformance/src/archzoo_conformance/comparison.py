"""One scenario of one model against its reference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo import Model
from archzoo_conformance import tolerance
from archzoo_conformance.errors import Skip, one_line
from archzoo_conformance.localise import localise
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.results import Result, Verdict
from archzoo_conformance.router_ties import can_tie, match_ties
from archzoo_conformance.scenarios import Scenario, Tokens


class Target(NamedTuple):
    """Where and how a model runs."""

    device: torch.device
    backend: str
    dtype: torch.dtype

    def labels(self) -> dict[str, str]:
        return {"backend": self.backend, "dtype": str(self.dtype).removeprefix("torch.")}


PLAIN = Target(torch.device("cpu"), "torch", torch.float32)
Logits = tuple[Sequence[Tokens], Sequence[Tensor]]
"""Some sequences, and a model's logits for each."""
_SAMPLES = 12


def compare(model: Model, oracle: Oracle, scenario: Scenario, trace: bool | None = None) -> Result:
    """`trace` says whether to go through the blocks; by default only a failure does."""

    def run() -> Logits:
        return scenario.sequences, scenario.run(model)

    result = Result(status="failed", reference=oracle.name)
    try:
        first = sequences, logits = run()
    except Exception as error:  # the plugin's code
        result.reason = one_line(error)
    else:
        wanted = oracle.logits(sequences[0]).shape[-1]
        if (found := logits[0].shape[-1]) != wanted:
            result.reason = f"the model has {found} logits a token, and the reference {wanted}"
            return result
        result, _ = judged_despite_ties(model, oracle, first, run)
    result.notes += oracle.notes
    if result.status == "failed" if trace is None else trace:
        try:
            divergence, result.by_block = localise(model, oracle, scenario)
        except Exception as error:  # the verdict stands, whatever a faulty model does to the trace
            result.notes.append(f"the blocks could not be traced: {one_line(error)}")
        else:
            if result.status == "failed":
                result.first_divergence = divergence
                if divergence is None:
                    result.notes.append("no block is wrong by itself on the reference's input")
    return result


def judged(oracle: Oracle, found: Logits, dtype: torch.dtype) -> Result:
    sequences, logits = found
    measures, verdict, curve = tolerance.judge(logits, oracle, sequences, dtype)
    return Result(
        status=verdict.status,
        reference=oracle.name,
        measures=measures,
        verdict=verdict,
        by_position=curve,
    )


def judged_despite_ties(
    model: Model, oracle: Oracle, found: Logits, again: Callable[[], Logits]
) -> tuple[Result, Logits]:
    """The result, and the logits that it is of: in fp32, those of a rerun if a tie was to blame."""
    result = judged(oracle, found, model.dtype)
    if model.dtype != torch.float32 or tolerance.is_proof(result.verdict) or not can_tie(model):
        return result, found
    best, notes = match_ties(
        model, oracle, found, again, lambda run: tolerance.total_excess(oracle, *run)
    )
    if notes:
        result = judged(oracle, best, model.dtype)
        result.notes += notes
    if tolerance.is_proof(result.verdict):
        return result, best
    if not oracle.by_block:
        for run in (best, found) if notes else (found,):  # a swap may have helped only by chance
            if rerun := _against_reruns(oracle, run):
                rerun.notes += notes if run is best else []
                return rerun, run
    tolerance.require_meaningful(result.verdict)
    return result, best


def _against_reruns(oracle: Oracle, found: Logits) -> Result | None:
    """A model that quantises its activations has ties between two codes too, which no hook sees.

    The reference breaks them either way as its last bits change, and one such run may match.
    """
    runs = []
    for tokens, logits in zip(*found, strict=True):
        if (run := tolerance.matching_run(oracle, tokens, logits)) is None:
            return None
        runs.append(run)
    measures = tolerance.measures(torch.cat(list(found[1])), torch.cat(runs))
    return Result(
        status="passed",
        reference=oracle.name,
        measures=measures,
        verdict=Verdict(measure="max_error", value=measures.max_error, bound=tolerance.FP32_BOUND),
        notes=["it matches a rerun of the reference, whose last bits broke a tie the other way"],
    )


def with_resampling(
    attempt: Callable[[int, bool | None], Result], dtype: torch.dtype, trace: bool | None
) -> Result:
    """In 16 bits, a result above the bound is decided on a larger sample that includes it.

    Rounding can flip one early choice of experts, on either side, and so move a whole sequence.
    `attempt` takes a number of samples, and `trace`.
    """
    result = attempt(1, trace)
    verdict = result.verdict
    if dtype == torch.float32 or verdict is None or verdict.holds or verdict.value == torch.inf:
        return result
    result = attempt(_SAMPLES, trace)
    result.notes.append(f"a 16-bit result above the bound was decided on {_SAMPLES} samples")
    return result


def outcome(run: Callable[[], Result]) -> Result:
    """A plugin and its reference are foreign code: whatever they raise is a finding."""
    try:
        return run()
    except Skip as skip:
        return Result(status="skipped", reason=str(skip))
    except Exception as error:
        return Result(status="failed", reason=one_line(error))
