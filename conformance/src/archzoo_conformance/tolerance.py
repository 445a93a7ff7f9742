"""How far logits are from the reference's, and whether rounding explains it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import sqrt
from statistics import fmean, median_low

import torch
from torch import Tensor

from archzoo_conformance import rounding
from archzoo_conformance.errors import Skip, one_line
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.results import Curve, Measures, Verdict
from archzoo_conformance.scenarios import Tokens

FP32_BOUND = 1e-4
"""On any logit in fp32, unless the reference's own rounding error is of that order."""
FP32_FACTOR = 4.0
"""Times the reference's own rounding error in fp32."""
MEANINGLESS = 1e-2
"""An error in fp32 that a changed choice of experts or keys may cause, and any fault too."""
HALF_FACTOR = 1.5
"""Times the reference's median relative error in the same 16-bit dtype."""
_RERUNS, _TIE_FACTOR = 8, 10
_RERUN_WITHIN = 100
"""Times the gap to fp64. An error beyond that is no rounding, and not worth more passes."""
BANNED = -1e4
"""Logits and scores below this mean "never", whatever their value."""


def control(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the reference shows how much error rounding alone makes."""
    return torch.float64 if dtype == torch.float32 else dtype


def relative_errors(values: Tensor, expected: Tensor) -> Tensor:
    """Each row's relative L2 error; infinite where it is not a number."""
    values, expected = comparable(values, expected)
    errors: Tensor = (values - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


def measures(logits: Tensor, expected: Tensor) -> Measures:
    kls = []
    for ours, theirs in zip(logits.split(64), expected.split(64), strict=True):
        p, q = theirs.double().log_softmax(-1), ours.double().log_softmax(-1)
        kls.append(torch.where(p.exp() > 0, p.exp() * (p - q), 0).sum(-1))
    return Measures(
        max_error=largest_errors(logits, expected).max().item(),
        median_relative_error=relative_errors(logits, expected).median().item(),
        kl=torch.cat(kls).mean().clamp(min=0).nan_to_num(torch.inf, torch.inf).item(),
        top1=(logits.argmax(-1) == expected.argmax(-1)).float().mean().item(),
    )


def largest_errors(logits: Tensor, expected: Tensor) -> Tensor:
    logits, expected = comparable(logits, expected)
    return (logits - expected).abs().amax(-1).nan_to_num(torch.inf, torch.inf)


def total_excess(oracle: Oracle, sequences: Sequence[Tokens], logits: Sequence[Tensor]) -> float:
    """By how much the positions miss the bound of fp32, together."""
    expected = torch.cat([oracle.logits(tokens) for tokens in sequences])
    return (largest_errors(torch.cat(list(logits)), expected) - FP32_BOUND).relu().sum().item()


def rounded(oracle: Oracle, sequences: Sequence[Tokens], dtype: torch.dtype) -> Tensor:
    """The reference's logits in the control dtype."""
    try:
        logits = torch.cat([oracle.logits(tokens, control(dtype)) for tokens in sequences])
    except (RuntimeError, TypeError) as error:
        raise Skip(f"the reference does not run in {control(dtype)}: {one_line(error)}") from error
    if not logits.amax(-1).isfinite().all():
        raise Skip(f"the reference itself overflows in {control(dtype)}")
    return logits


def judge(
    logits: Sequence[Tensor], oracle: Oracle, sequences: Sequence[Tokens], dtype: torch.dtype
) -> tuple[Measures, Verdict, Curve]:
    """The curve is of the sequence with the most rows."""
    ours, expected = torch.cat(list(logits)), torch.cat([oracle.logits(t) for t in sequences])
    found, own = measures(ours, expected), None
    if dtype == torch.float32:
        verdict = Verdict(measure="max_error", value=found.max_error, bound=FP32_BOUND)
        if not verdict.holds:
            with suppress(Skip):
                own = rounded(oracle, sequences, dtype)
                verdict = _by_gap(verdict, largest_errors(own, expected).max().item())
        gap = verdict.reference_error
        if not verdict.holds and (gap is None or verdict.value <= _RERUN_WITHIN * gap):
            verdict = _by_gap(verdict, _gap_of_reruns(oracle, sequences, expected))
    else:
        own = rounded(oracle, sequences, dtype)
        verdict = by_own_error(ours, own, expected)
    shown, tokens = max(zip(logits, sequences, strict=True), key=lambda pair: len(pair[0]))
    curve = Curve(ours=points(relative_errors(shown, oracle.logits(tokens))), start=tokens.first)
    if own is not None:
        own = oracle.logits(tokens, control(dtype))
        curve.reference = points(relative_errors(own, oracle.logits(tokens)))
    return found, verdict, curve


def _by_gap(verdict: Verdict, gap: float) -> Verdict:
    bound = max(FP32_BOUND, FP32_FACTOR * gap)
    return verdict.model_copy(update={"bound": bound, "reference_error": gap})


def matching_run(oracle: Oracle, tokens: Tokens, logits: Tensor) -> Tensor | None:
    """The reference's usual run, or a rerun that broke a tie otherwise, if it has these logits."""

    def same(one: Tensor, other: Tensor) -> bool:
        return bool(largest_errors(one, other).max() <= FP32_BOUND)

    if same(logits, usual := oracle.logits(tokens)):
        return usual
    others = (run for run in _reruns(oracle, [tokens]) if not same(run, usual))
    return next((run for run in others if same(logits, run)), None)


def _reruns(oracle: Oracle, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
    """The reference's logits in fp32, each time with other last bits in its matrix products."""
    for seed in range(_RERUNS):
        with rounding.OtherLastBits(seed):
            logits = torch.cat([oracle.once(tokens) for tokens in sequences])
        yield logits


def _gap_of_reruns(oracle: Oracle, sequences: Sequence[Tokens], expected: Tensor) -> float:
    """The root mean square of the reference's largest errors when it rounds in other ways.

    Where one place in a model amplifies rounding, the gap to fp64 is a single draw of that error,
    and is often several times smaller than the next. Reruns far above the others are left out:
    they have broken a tie the other way.
    """
    gaps = [largest_errors(x, expected).max().item() for x in _reruns(oracle, sequences)]
    most = _TIE_FACTOR * max(_TIE_FACTOR * min(gaps), FP32_BOUND)  # most may have broken it
    most = min(most, _TIE_FACTOR * median_low(gap for gap in gaps if gap <= most))
    return sqrt(fmean(gap**2 for gap in gaps if gap <= most))


def is_proof(verdict: Verdict | None) -> bool:
    """Whether it passes in fp32, and not just since a tie has moved the reference as far."""
    return verdict is not None and verdict.holds and verdict.value <= MEANINGLESS


def require_meaningful(verdict: Verdict | None) -> None:
    if verdict and verdict.measure == "max_error" and verdict.holds and not is_proof(verdict):
        gap = verdict.reference_error
        raise Skip(f"rounding moves the reference's own logits by {gap:.1g}: too much to judge")


def by_own_error(logits: Tensor, own: Tensor, expected: Tensor) -> Verdict:
    """`own` are the reference's logits when it rounds as coarsely."""
    errors, gap = relative_errors(logits, expected), relative_errors(own, expected).median().item()
    # A median would overlook a few rows that are not numbers.
    finite = largest_errors(logits, expected).max() < torch.inf
    return Verdict(
        measure="median_relative_error",
        value=errors.median().item() if finite else torch.inf,
        bound=HALF_FACTOR * gap,
        reference_error=gap,
    )


def points(errors: Tensor) -> list[float]:
    return [float(f"{error:.3g}") for error in errors.tolist()]


def comparable(values: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, and with zeros where both sides mean "never"."""
    banned = (values < BANNED) & (expected < BANNED) & (expected.amax(-1, keepdim=True) < -BANNED)
    return values.float().masked_fill(banned, 0), expected.float().masked_fill(banned, 0)
