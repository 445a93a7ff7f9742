"""Checking installed plugins."""

from collections.abc import Callable, Sequence

from pydantic import ValidationError

from archzoo import Architecture, ArchzooError
from archzoo.errors import describe
from archzoo_conformance import checks, internals, suite
from archzoo_conformance.checks.case import Case
from archzoo_conformance.results import Result, Subject

Progress = Callable[[int, int, str], None]
"""Told how many parts are done, of how many, and what is running."""


def choose(
    plugin: str | None, names: Sequence[str]
) -> tuple[dict[str, Architecture], dict[str, str]]:
    """The architectures to check, and the plugins that would have been checked had they loaded."""
    found, broken = internals.installed(plugin)
    if unknown := [name for name in names if name not in found]:
        raise ArchzooError(f"no architecture is named {unknown[0]!r}; there are {', '.join(found)}")
    if not found and not broken:
        raise ArchzooError("no plugin is installed; write one with `archzoo new NAME`")
    return ({name: found[name] for name in names}, {}) if names else (found, broken)


def expand(names: Sequence[str]) -> list[str]:
    """Names of checks and groups of them, as checks."""
    wanted = {check for name in names for check in checks.GROUPS.get(name, (name,))}
    if unknown := sorted(wanted - set(checks.ALL)):
        known = ", ".join([*checks.ALL, *checks.GROUPS])
        raise ArchzooError(f"no check is named {unknown[0]!r}; there are {known}")
    return [check for check in checks.ALL if check in wanted or not wanted]


def parse_replay(text: str) -> Case:
    try:
        return Case.model_validate_json(text)
    except ValidationError as error:
        raise ArchzooError(f"--replay takes a case as it was printed: {describe(error)}") from None


def check(
    plugin: str | None, names: Sequence[str], options: suite.Options, progress: Progress
) -> list[Subject]:
    found, broken = choose(plugin, names)
    subjects = []
    for done, (name, architecture) in enumerate(found.items()):
        subjects.append(subject := Subject(name=name, plugin=architecture.plugin))
        progress(done, len(found), name)
        for result in suite.run(name, architecture, options):
            subject.results.append(result)
            progress(done, len(found), f"{name}: {result.check}")
    for name, why in broken.items():
        failure = Result(check="import", status="failed", reason=why)
        subjects.append(Subject(name=name, plugin=name, results=[failure]))
    return subjects
