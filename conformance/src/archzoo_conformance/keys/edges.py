"""Values that code often takes for something else: 0, an empty list and null."""

from collections.abc import Iterator

from archzoo_conformance.keys.contexts import Context, Finding
from archzoo_conformance.keys.search import Search


def findings(search: Search) -> list[Finding]:
    """For each key that matters, the first place where such a value moves the logits."""
    found = []
    for name, first in {f.key: f for f in reversed(search.outcome.findings)}.items():
        tries = (
            Finding(name, start, [{name: value}])
            for context, value in _tries(search, first)
            for start in (context, search.after(context, search.smaller()) or context)
        )
        if finding := next((f for f in tries if any(search.moving(f))), None):
            found.append(finding)
    return found


def _tries(search: Search, first: Finding) -> Iterator[tuple[Context, object]]:
    name, context, run = first.key, first.context, search.run(first.context)
    key, value = run.keys[name], first.options[0].get(name)
    if key.inherited:
        return
    if isinstance(value, list):
        yield context, []
    is_count = type(value) is int and not search.is_depth(first)
    zero = search.after(context, {name: 0}) if is_count else None
    if zero and search.run(zero).shapes.keys() < run.shapes.keys():  # it leaves a part out
        yield context, 0
    if key.value is not None and "None" in key.hint and not search.after(context, {name: None}):
        yield from ((alike, None) for alike in search.alike(context))
