"""Each key that moves the reference's logits, the plugin must follow or refuse by name."""

import json
import re
from collections.abc import Iterable
from functools import partial

from torch import Tensor

from archzoo import Architecture, ArchzooError, testing
from archzoo_conformance import tolerance
from archzoo_conformance.checks import variants
from archzoo_conformance.errors import Skip, one_line
from archzoo_conformance.keys import edges
from archzoo_conformance.keys.contexts import Context, Finding
from archzoo_conformance.keys.edits import DELETED, Config, describe, leaves
from archzoo_conformance.keys.explorer import is_rope_key
from archzoo_conformance.keys.runs import DECODED, Weights
from archzoo_conformance.keys.search import Search
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, Refused, TinyCheckpoint, full_config

_SHOWN = 4 * tolerance.FP32_BOUND
"""A change that moves no logit by this much might be ignored, and still pass."""


def cases(search: Search) -> variants.Cases:
    outcome, judge = search.outcome, _Judge(search)
    if not search.roots:
        error = search.runs.attempt(search.base.config)
        reason = f"no key is proven, since the search cannot run the reference: {error}"
        yield "", partial(Result, status="failed", reason=reason)
    for finding in [*outcome.findings, *_aliases(search), *edges.findings(search)]:
        yield _label(finding), partial(judge.follows, finding)
    for finding in outcome.inert:
        if _plugin_reads(search, finding):
            yield _label(finding), partial(judge.ignores, finding)
    for finding in search.length_limit():
        yield f"{_label(finding)}, as the limit on length", partial(_limit, search, finding)
    in_decoding = search.only_in_decoding()
    for finding in in_decoding:
        yield f"{_label(finding)}, in decoding", partial(_DecodingJudge(search).follows, finding)
    for name in search.never_mattered():
        if all(finding.key != name for finding in in_decoding):
            reason = "no value that was tried moves the reference's logits"
            yield name, partial(Result, status="skipped", reason=reason, key=name)


class _Judge:
    _suffix = ""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._verdicts: dict[str, Result | Refused | Skip] = {}
        self._logits: dict[str, Tensor] = {}

    def follows(self, finding: Finding) -> Result:
        """It must be right both before and after the change, or it may have one value built in."""
        declined = []
        before = self._verdict(finding.context)
        if not isinstance(before, Result):
            declined.append((finding.context, before))
        elif before.status == "failed":
            blame = {"key": finding.key, "proof": "failed"} if finding.context.changes else {}
            return before.model_copy(update=blame)  # a wrong example is no one key's fault
        for context in self._changed(finding):
            verdict = self._verdict(context)
            passed = isinstance(verdict, Result) and verdict.status == "passed"
            if passed and self._is_hidden(finding.context, context):
                verdict = self._verdict(context, on_other_weights=True)
            if not isinstance(verdict, Result):
                declined.append((context, verdict))
            elif verdict.status == "failed":
                return verdict.model_copy(update={"key": finding.key, "proof": "failed"})
            elif isinstance(before, Result):
                return verdict.model_copy(update={"key": finding.key, "proof": "followed"})
            else:  # right on one side only, which proves nothing of the key
                break
        refusals = [(context, why) for context, why in declined if isinstance(why, Refused)]
        result = Result(status="skipped", reason=str(declined[0][1]), key=finding.key)
        for context, why in refusals:
            if _names_a_change(str(why), context, self._search.base.architecture):
                result.case, result.reason, result.proof = str(context), str(why), "refused"
                return result
        if refusals:
            result.status, result.proof, result.config = "failed", "failed", refusals[0][0].config
            result.reason = f"{refusals[0][1]}; a refusal must name the key, here {finding.key}"
        return result

    def ignores(self, finding: Finding) -> Result:
        if not isinstance(verdict := self._verdict(self._search.changed(finding)), Result):
            raise Skip(str(verdict))
        if verdict.status == "passed":
            return verdict
        if (
            isinstance(before := self._verdict(finding.context), Result)
            and before.status == "failed"
        ):
            return before.model_copy()
        notes = [*verdict.notes, f"in this config, the reference ignores {finding.key}"]
        return verdict.model_copy(update={"key": finding.key, "proof": "failed", "notes": notes})

    def _changed(self, finding: Finding) -> Iterable[Context]:
        return self._search.moving(finding)

    def _scenario(self, tiny: TinyCheckpoint) -> Scenario:
        return variants.one_prefill(tiny)

    def _is_hidden(self, before: Context, after: Context) -> bool:
        """Whether the change is too small to judge on the checkpoint's weights."""
        first, second = (self._logits.get(_key(context)) for context in (before, after))
        if first is None or second is None or first.shape != second.shape:
            return False
        return bool(tolerance.largest_errors(first, second).max() < _SHOWN)

    def _verdict(self, context: Context, on_other_weights: bool = False) -> Result | Refused | Skip:
        """The other weights are drawn like the search's, on which the change has shown."""
        key, base, tensors = _key(context) + " again" * on_other_weights, self._search.base, None

        def scenario(tiny: TinyCheckpoint) -> Scenario:
            made = self._scenario(tiny)
            self._logits[key] = tiny.oracle.logits(made.sequences[0])
            return made

        if key not in self._verdicts:
            try:
                if on_other_weights:
                    with base.variant(context.config) as tiny:
                        tensors = Weights().like(tiny.tensors)
                result = variants.compare(
                    base, context.config, tensors, make_scenario=scenario, known_valid=True
                )
            except (Refused, Skip) as declined:
                self._verdicts[key] = declined.with_traceback(None)
                return declined
            except Exception as error:  # the plugin's code, on a config that the reference runs
                result = Result(status="failed", reason=one_line(error), config=context.config)
            result.case = f"{context}{self._suffix}"
            if on_other_weights:
                result.notes.append("the usual weights hide this change, so others were drawn")
            self._verdicts[key] = result
        return self._verdicts[key]


class _DecodingJudge(_Judge):
    """For a key that acts only on the reference's KV cache."""

    _suffix = ", in decoding"

    def _changed(self, finding: Finding) -> Iterable[Context]:
        return [self._search.changed(finding)]

    def _scenario(self, tiny: TinyCheckpoint) -> Scenario:
        if tiny is not self._search.base:  # which other cases share, and which decodes as one pass
            tiny.oracle.decodes_stepwise = True
        ids = tiny.tokens("variant", tiny.room(SHORT))
        return Scenario([[Tokens(ids, len(ids) - DECODED)]])


def _key(context: Context) -> str:
    return json.dumps(context.config, sort_keys=True)


def _limit(search: Search, finding: Finding) -> Result:
    architecture, changes = search.base.architecture, finding.options[0]
    config = search.runs.edit(finding.context.config, changes)
    try:
        found = testing.parse(architecture, full_config(architecture, config))
    except ArchzooError as error:
        raise Skip(f"the plugin refuses the config: {error}") from error
    if found.max_position_embeddings == changes[finding.key]:
        return Result(status="passed")
    reason = f"the plugin's max_position_embeddings stays {found.max_position_embeddings}"
    return Result(status="failed", reason=reason, key=finding.key, proof="failed", config=config)


def _label(finding: Finding) -> str:
    return f"{finding.context.example} with {describe(finding.changes)}"


def _aliases(search: Search) -> list[Finding]:
    """A key's first finding under each of its other names, if that is the same to the reference."""
    found = []
    for finding in {f.key: f for f in reversed(search.outcome.findings)}.values():
        changes, context = finding.options[0], finding.context
        key = search.run(context).keys[finding.key]
        for alias in () if key.inherited or finding.key not in changes else key.aliases:
            respelt = changes | {finding.key: DELETED, alias: changes[finding.key]}
            same, usual = (search.after(context, c) for c in (respelt, changes))
            if same and usual and not search.run(same).differs(search.run(usual)):
                found.append(Finding(alias, context, [respelt]))
    return found


def _plugin_reads(search: Search, finding: Finding) -> bool:
    """Whether the plugin takes a change that the reference ignores for a different config."""
    architecture, context = search.base.architecture, finding.context
    key = search.run(context).keys[finding.key]
    if key.inherited or not key.certain or is_rope_key(finding.key):
        return False

    def parse(config: Config) -> object:
        return testing.parse(architecture, full_config(architecture, config))

    try:
        return parse(context.config) != parse(search.changed(finding).config)
    except ArchzooError:
        return False


def _names_a_change(message: str, context: Context, architecture: Architecture) -> bool:
    """A changed key under any of its spellings, or its value: core's layers know only values. Any
    message may say 1 or 2."""
    words, fields = set(), testing.spellings(architecture).values()
    for key, value in leaves(context.changes):
        items = value if isinstance(value, list) else [value]
        telling = (x for x in items if isinstance(x, str | float) or (type(x) is int and x > 2))
        words |= {*key.split("."), *map(str, telling)}
        words |= {other for spellings in fields if key in spellings for other in spellings}
    return any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", message) for word in words)
