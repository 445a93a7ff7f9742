"""The words and counts that every form of a report shares."""

import json
from collections import Counter
from collections.abc import Iterator

from archzoo_conformance import checks
from archzoo_conformance.results import Report, Result, Status, Subject, overall

_MEASURES = {
    "max_error": "largest logit error",
    "median_relative_error": "median relative error",
    "max_regret": "largest gap to the reference's best token",
    "median_regret": "median gap to the reference's best token",
    "max_relative_error": "largest relative error of a row",
    "kl": "mean KL",
}
_SHORT = {"max_error": "max", "median_relative_error": "rel.", "kl": "KL"}
FIGURES = ("max error", "median rel.", "KL", "top-1", "bound")


def columns(report: Report) -> list[str]:
    found = dict.fromkeys(r.check for subject in report.subjects for r in subject.results)
    return [c for c in checks.ALL if c in found] + [c for c in found if c not in checks.ALL]


def cell(subject: Subject, check: str) -> tuple[Status, str]:
    """One architecture's cases of one check: how they went, and how many of them passed."""
    results = [result for result in subject.results if result.check == check]
    status, count = overall(results), Counter(result.status for result in results)
    if status == "skipped":
        return status, "skip" if results else ""
    if status == "failed":
        return status, f"FAIL {count['failed']}"
    return status, f"{count['passed']}/{len(results)}"


def title(subject: Subject, result: Result) -> str:
    words = subject.name, result.check, result.case, result.backend, result.dtype
    return " · ".join(word for word in words if word)


def figures(result: Result) -> tuple[str, ...]:
    """In the order of FIGURES."""
    if (m := result.measures) is None:
        return ("",) * len(FIGURES)
    bound = ""
    if (verdict := result.verdict) is not None:
        bound = f"{verdict.bound:.2e} {_SHORT[verdict.measure]}"
    errors = m.max_error, m.median_relative_error, m.kl
    return (*(f"{error:.2e}" for error in errors), f"{m.top1:.1%}", bound)


def findings(result: Result) -> Iterator[tuple[str, str]]:
    """What there is to say of a result, each line with its heading."""
    if result.reason:
        yield "reason", result.reason
    if (verdict := result.verdict) is not None:
        own = verdict.reference_error
        aside = "" if own is None else f" (the reference's own rounding error is {own:.3g})"
        side = "within" if verdict.holds else "above"
        what = _MEASURES[verdict.measure]
        yield "measured", f"{what} {verdict.value:.3g}, {side} the bound {verdict.bound:.3g}{aside}"
    if (divergence := result.first_divergence) is not None:
        yield "first divergence", str(divergence)
        if divergence.hint:
            yield "hint", divergence.hint
    for note in result.notes:
        yield "note", note
    if result.config is not None:
        yield "config", json.dumps(result.config)
    if result.replay:
        yield "replay", result.replay


def distinct_failures(subject: Subject) -> list[tuple[Result, str]]:
    """One failure for each cause, in fp32 if it shows there, and which others share the cause."""
    groups: dict[object, list[Result]] = {}
    for result in (result for result in subject.results if result.status == "failed"):
        place = result.first_divergence
        cause: object = result.reason or (place and place.part) or result.check
        if result.check == "greedy" and groups:  # wrong logits choose wrong tokens
            cause = next(iter(groups))
        groups.setdefault(result.check if result.check == "drawn" else cause, []).append(result)
    found = []
    for group in groups.values():
        shown, *rest = sorted(group, key=lambda result: result.dtype != "float32")
        where = ", ".join(dict.fromkeys(result.check for result in rest))
        found.append((shown, f" (and {len(rest)} alike: {where})" if rest else ""))
    return found


def proven(subject: Subject) -> dict[str, list[str]]:
    """The keys of the reference, under a heading for what was proven of them."""
    if (keys := subject.keys) is None:
        return {}
    lists = {
        "keys not followed": keys.failed,
        "keys followed": keys.followed,
        "keys refused": keys.refused,
        "keys never made to matter": keys.never_mattered,
    }
    return {heading: names for heading, names in lists.items() if names}


def skips(report: Report) -> dict[str, list[str]]:
    """For each reason to skip, what was skipped for it. `proven` has the keys."""
    found: dict[str, dict[str, None]] = {}
    for subject in report.subjects:
        keys = subject.keys
        listed = [] if keys is None else [*keys.refused, *keys.never_mattered]
        for result in (r for r in subject.results if r.status == "skipped" and r.key not in listed):
            what = " ".join(filter(None, (subject.name, result.case or result.check)))
            if result.check == "backends":
                what = f"the {result.backend} backend"
            found.setdefault(result.reason or "", {})[what] = None
    return {reason: list(items) for reason, items in found.items()}


def notes(report: Report) -> list[str]:
    """Known faults that were worked around, and the like."""
    return list(
        dict.fromkeys(
            f"{subject.name}: {note}"
            for subject in report.subjects
            for result in subject.results
            if result.status == "passed"
            for note in result.notes
        )
    )


def conclusion(report: Report) -> tuple[Status, str]:
    count = Counter(r.status for subject in report.subjects for r in subject.results)
    status = overall(report.subjects)
    tally = ", ".join(f"{count[s]} {s}" for s in ("failed", "passed", "skipped") if count[s])
    settings = ", ".join(f"{name} {value}" for name, value in report.settings.items())
    word = "NOTHING CHECKED" if status == "skipped" else status.upper()
    return status, f"{word}: {tally} ({settings})"
