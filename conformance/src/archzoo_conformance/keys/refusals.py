"""What a plugin refuses in one config it may take, and misread, in another."""

from collections.abc import Iterator, Sequence
from itertools import chain

from archzoo_conformance.keys import values
from archzoo_conformance.keys.contexts import Context, Contexts, Finding


def where_accepted(
    contexts: Contexts, finding: Finding, others: Sequence[Context]
) -> Finding | None:
    """The same change where it matters and the plugin takes it, unless it does so already."""
    sides = finding.context, next(contexts.moving(finding))
    if not (reasons := [why for c in sides if (why := contexts.refusal(c.config))]):
        return None
    for start in chain(others, _with_named_keys_changed(contexts, finding, reasons)):
        if finding.key not in contexts.run(start).keys:
            continue
        for changes in finding.options:  # asking the plugin costs less than running the reference
            configs = contexts.runs.edit(start.config, changes), start.config
            if not any(map(contexts.is_refused, configs)):
                if any(contexts.moving(found := Finding(finding.key, start, [changes]))):
                    return found
                if not isinstance(changes.get(finding.key), list):  # which it may have already
                    break
    return None


def _with_named_keys_changed(
    contexts: Contexts, finding: Finding, reasons: Sequence[str]
) -> Iterator[Context]:
    """A refusal of two keys together names both."""
    run = contexts.run(finding.context)
    for name in run.named_in(" ".join(reasons)):
        if name != finding.key:
            for changes in values.guesses(name, run)[:3]:
                if new := contexts.after(finding.context, changes):
                    yield new
