"""Rules that show only in a deep model or a long sequence, and options that meet each other."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from archzoo import ArchzooError, testing
from archzoo_conformance import structure
from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import outcome
from archzoo_conformance.errors import Skip
from archzoo_conformance.keys import values
from archzoo_conformance.keys.contexts import Context, Finding, resized
from archzoo_conformance.keys.edits import DELETED, Changes, Config, describe
from archzoo_conformance.keys.explorer import is_rope, is_rope_key
from archzoo_conformance.keys.runs import DECODED
from archzoo_conformance.keys.search import Search
from archzoo_conformance.results import Result
from archzoo_conformance.scenarios import Scenario, Tokens
from archzoo_conformance.tiny_checkpoint import SHORT, TinyCheckpoint, full_config

_DEPTHS = 13, 12, 16, 10
"""The first has two periods of the usual layer patterns, and a last block that is on none of them.
The rest are for families that take only whole periods."""
_LAYER_RULE = re.compile(r"layer|dense|step|interval|pattern|period|freq|offset")
"""Words in the names of integers that say which layers are of which kind."""
_PERIOD, _INDICES = 5, [1, 4, 9]
_WIDE = 32
_LONGEST_WINDOW = 4096
"""The reference's attention is eager, so its memory grows with the square."""


def cases(search: Search) -> variants.Cases:
    if not search.roots:
        return
    deep = (search.deeper(search.bare(search.roots[0]), count) for count in _DEPTHS)
    plain = next((c for c in deep if _is_deep(search, c) and not search.is_refused(c.config)), None)
    if plain is None:
        reason = f"the two sides share no tiny model of {min(_DEPTHS)} blocks or more"
        yield "a deep model", partial(Result, status="skipped", reason=reason)
        plain = search.bare(search.roots[0])
    count = values.depth(search.run(plain))
    changed = *combined(search, count), *_rules(search, count), *_at_one(search), *_uneven(search)
    for label, context in ("its defaults", plain), *changed:
        blocks = values.depth(search.run(context))
        run = partial(_compare, search, context)
        yield f"{context.example} with {blocks} blocks and {label}", run
    for context, window in _unexplained_windows(search, plain):
        yield (
            f"{context}, past {window} tokens",
            partial(_past, search.base, context.config, window),
        )
        break


def _compare(search: Search, context: Context) -> Result:
    """A failure names the changes that it needs, found by undoing each in turn."""

    def compare(config: Config, trace: bool | None = None) -> Result:
        return variants.compare(search.base, config, make_scenario=_prefill_and_decode, trace=trace)

    if (result := compare(context.config)).status != "failed":
        return result
    root = next(root for root in search.roots if root.example == context.example)

    def with_only(changes: Changes) -> Result:
        fewer = search.after(root, changes)
        return compare(fewer.config, trace=False) if fewer else Result(status="skipped")

    needed = context.changes
    for name in context.changes:
        rest = {key: value for key, value in needed.items() if key != name}
        again = outcome(partial(with_only, rest))
        if again.status == "failed" and again.reason == result.reason:
            needed = rest
    if needed:
        result.notes.append(f"these changes to the example are enough to fail: {describe(needed)}")
    return result


def combined(
    search: Search, blocks: int, accepts: Callable[[Config], bool] = bool
) -> Iterator[tuple[str, Context]]:
    """With as many options changed at once as both sides accept. A switch may turn off what a
    number is for, so switches and lists change only in the second."""
    findings = [f for f in search.outcome.findings if is_option(search, f)]
    findings = [f for f in findings if not any(map(is_rope_key, f.changes))]  # the table stays
    numbers = [f for f in findings if not isinstance(f.options[0].get(f.key), bool | list)]
    for label, root, chosen in (
        ("other constants", search.roots[0], numbers[::-1]),
        ("other constants, switches and lists", search.roots[-1], findings),
    ):
        root = search.deeper(root, blocks)
        count = values.depth(search.run(root))
        one_each = {finding.key: finding for finding in chosen}.values()
        changes = [_at_depth(search, finding, count) for finding in one_each]
        changes.sort(key=len)  # so that a change does not undo another's companions
        yield (
            label,
            search.with_most(root, changes, lambda c: not search.is_refused(c) and accepts(c)),
        )


def _is_deep(search: Search, context: Context) -> bool:
    return values.depth(search.run(context)) >= min(_DEPTHS)


def _rules(search: Search, blocks: int) -> Iterator[tuple[str, Context]]:
    """Each rule for the layers with values that a shallow model cannot tell apart, and with 0."""
    for name, finding in {f.key: f for f in reversed(search.outcome.findings)}.items():
        value, run = finding.options[0].get(name), search.run(finding.context)
        count = values.depth(run)
        if type(value) is int and _LAYER_RULE.search(name) and is_option(search, finding):
            tries: list[tuple[Any, int]] = [(0, count), (_PERIOD, blocks)]
        elif isinstance(value, list) and 0 < len(value) < count and _are_indices(value, count):
            tries = [(_INDICES, blocks)]
        else:
            continue
        for other, depth in tries:
            before, change = search.deeper(finding.context, depth), {name: other}
            options = [change, change | search.smaller()]
            if context := next(search.moving(Finding(name, before, options)), None):
                yield describe(change), context


def _at_one(search: Search) -> Iterator[tuple[str, Context]]:
    """Code often treats a count of 1 apart, such as one expert for a token, and then a switch may
    mean something else."""
    first = {f.key: f for f in reversed(search.outcome.findings) if is_option(search, f)}
    keys = {name: search.run(finding.context).keys[name] for name, finding in first.items()}
    switches = (name for name, key in keys.items() if type(key.value) is bool or "bool" in key.hint)
    flips = [first[name].options[0] for name in switches]
    for name, finding in first.items():
        unset = keys[name].value is None and "int" in keys[name].hint
        if not (type(keys[name].value) is int or unset) or _LAYER_RULE.search(name):
            continue
        one = search.after(finding.context, finding.options[0] | {name: 1})
        if one and not search.is_refused(one.config):
            yield f"{name}=1", one
            flipped = search.with_most(one, flips, lambda config: not search.is_refused(config))
            if flipped.config != one.config:
                yield f"{name}=1, with other switches", flipped


def _uneven(search: Search) -> Iterator[tuple[str, Context]]:
    """Sizes that are no powers of two show how a size that follows from them is rounded."""
    root = search.roots[0]
    keys = search.run(root).keys
    stated = {name: keys[name] for name in root.config if name in keys}
    derived = [name for name, key in stated.items() if key.default in (None, "auto")]
    sizes = {f.key for f in search.widths()}.difference(derived)
    changes: list[Changes] = [
        {name: key.value + key.value // 8}
        for name, key in stated.items()
        if name in sizes and type(key.value) is int and key.value >= _WIDE
    ]
    changes += [{name: DELETED} for name in derived]
    context = search.with_most(root, changes, lambda config: not search.is_refused(config))
    if context.changes:
        yield "uneven sizes", context


def _are_indices(items: list[Any], blocks: int) -> bool:
    return all(type(item) is int and item < blocks for item in items)


def _plan(search: Search, config: Config) -> testing.Blueprint | None:
    architecture = search.base.architecture
    try:
        return testing.blueprint(architecture, full_config(architecture, config))
    except ArchzooError:
        return None


def is_option(search: Search, finding: Finding) -> bool:
    """Neither a size, a null nor a RoPE scaling, and not refused."""
    if search.is_size(finding) or finding.options[0].get(finding.key) is None or is_rope(finding):
        return False
    return not search.is_refused(next(search.moving(finding)).config)


def _at_depth(search: Search, finding: Finding, count: int) -> Changes:
    run = search.run(finding.context)
    changes = finding.changes | next(resized(finding.changes, values.depth(run), count))
    return {key: value for key, value in changes.items() if key != values.depth_key(run)}


def _prefill_and_decode(tiny: TinyCheckpoint) -> Scenario:
    ids = tiny.tokens("depth", tiny.room(SHORT))
    decoded = [] if tiny.oracle.decodes_stepwise else [[Tokens(ids, len(ids) - DECODED)]]
    return Scenario([[Tokens(ids)], *decoded])


def _unexplained_windows(search: Search, plain: Context) -> Iterator[tuple[Context, int]]:
    """A window that is too long to show, and that no key of the reference's states."""
    nulls = (  # in a short sequence, null is no different from a long default
        search.after(finding.context, {finding.key: None})
        for finding in search.outcome.findings
        if "window" in finding.key or finding.options[0].get(finding.key, 0) is None
    )
    for context in *search.roots, *filter(None, nulls), plain:
        keys = search.run(context).keys
        stated = [key.value for name, key in keys.items() if "window" in name]
        if (plan := _plan(search, context.config)) is not None:
            for window in sorted(structure.windows(plan.module)):
                if window >= SHORT and window not in stated:
                    yield context, window


def _past(base: TinyCheckpoint, config: Config, window: int) -> Result:
    if window > _LONGEST_WINDOW:
        raise Skip(f"the plugin has a window of {window} that no key states: too long to run")

    def scenario(tiny: TinyCheckpoint) -> Scenario:
        return Scenario([[Tokens(tiny.tokens("long", tiny.room(window + 16)))]])

    result = variants.compare(
        base, config, make_scenario=scenario, trace=False, max_length=window + 17
    )
    if result.status == "failed":
        result.notes.append(f"the plugin has a window of {window}, which no key states")
    return result
