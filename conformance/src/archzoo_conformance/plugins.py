"""Checking installed plugins."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial

import torch
from pydantic import ValidationError

from archzoo import Architecture, ArchzooError, ArchzooWarning, testing
from archzoo.testing import describe
from archzoo_conformance import checks, suite, workers
from archzoo_conformance.checks.case import Case
from archzoo_conformance.oracles import library
from archzoo_conformance.results import Result, Subject

Progress = Callable[[int, int, str], None]
"""Told how many parts are done, of how many, and what is running."""
_SHARES = 8
"""More processes for one architecture only wait for its search."""


def choose(
    plugin: str | None, names: Sequence[str]
) -> tuple[dict[str, Architecture], dict[str, str]]:
    """The architectures to check, and the plugins that would have been checked had they loaded."""
    found, broken = testing.installed(plugin)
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
    plugin: str | None,
    names: Sequence[str],
    options: suite.Options,
    jobs: int | None,
    progress: Progress,
) -> list[Subject]:
    """Tiny models gain nothing from threads. So on a CPU each core takes an architecture, or if
    there are fewer of them than cores, a share of each one's cases."""
    found, broken = choose(plugin, names)
    forks = sys.platform == "linux" and options.targets[0].device.type == "cpu"
    jobs = (jobs or min(len(os.sched_getaffinity(0)), max(len(found), _SHARES))) if forks else 1
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would walk all of torch and transformers
    gc.set_threshold(20_000)
    subjects: list[Subject] = []

    def add(name: str, result: Callable[[], Subject]) -> None:
        progress(len(subjects), len(found), name)
        try:
            subjects.append(result())
        except BrokenProcessPool:
            why = "a process died; --jobs 1 shows which architecture kills it"
            subjects.append(_failed(name, found[name].plugin, "process", why))

    if 1 < jobs <= len(found):
        with workers.pool(jobs) as pool:
            futures = {name: pool.submit(_subject, plugin, name, options) for name in found}
            for name, future in futures.items():
                add(name, future.result)
    else:
        for name in found:
            tell = partial(progress, len(subjects), len(found))
            add(name, partial(_subject, plugin, name, replace(options, jobs=jobs), tell))
    return subjects + [_failed(name, name, "import", why) for name, why in broken.items()]


def _failed(name: str, plugin: str, check: str, reason: str) -> Subject:
    result = Result(check=check, status="failed", reason=reason)
    return Subject(name=name, plugin=plugin, results=[result])


def _subject(
    plugin: str | None, name: str, options: suite.Options, tell: Callable[[str], object] = str
) -> Subject:
    architecture = testing.installed(plugin)[0][name]
    subject = Subject(name=name, plugin=architecture.plugin)
    tell(name)
    # A plugin's warnings are for the owners of real checkpoints, not for edited examples.
    with warnings.catch_warnings(action="ignore", category=ArchzooWarning), library.no_logs():
        for result in suite.run(name, architecture, options):
            subject.results.append(result)
            tell(f"{name}: {result.check}")
    return subject
