"""From the command's options to a report, and from a report to output and an exit status."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from archzoo import ArchzooError
from archzoo.cli.terminal import one_line, show_json, stdout_kept_clear
from archzoo.testing import LocalRanks
from archzoo_conformance import checkpoint, checks, plugins, suite
from archzoo_conformance.multi_rank import Split
from archzoo_conformance.reports import summary, terminal
from archzoo_conformance.results import Report, overall

_PACKAGES = "archzoo-core", "archzoo-conformance", "torch", "transformers"


def check_plugins(
    *,
    plugin: str | None,
    architectures: Sequence[str],
    only: Sequence[str],
    device: str,
    backends: Sequence[str],
    dtypes: Sequence[str],
    budget: int | None,
    seed: int,
    replay: str | None,
    jobs: int | None,
    split: tuple[int, int],
    trace: bool,
) -> Report:
    if replay is not None and len(architectures) != 1:
        raise ArchzooError("--replay needs the one --architecture that the case was drawn for")
    targets, absent = suite.Options.available(device, backends, dtypes)
    chosen, parts = plugins.expand(only if replay is None else ["drawn"]), Split(*split)
    if parts.size > 1:
        if only or replay:
            if others := [check for check in chosen if check not in checks.ENGINE]:
                raise ArchzooError(f"only the engine checks run across ranks, not {others[0]}")
        else:
            chosen = list(checks.ENGINE)
    options = suite.Options(
        targets,
        absent,
        only=chosen,
        budget=checks.BUDGET if budget is None else budget,
        seed=seed,
        replay=None if replay is None else plugins.parse_replay(replay),
        thorough=bool(dtypes or only),
        trace=trace,
        split=parts,
    )
    with _progress() as progress, TemporaryDirectory() as scratch, ExitStack() as stack:
        # Or Hypothesis would leave a folder wherever the command is run.
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", scratch)
        if parts.size > 1:
            options, jobs = replace(options, ranks=stack.enter_context(LocalRanks(parts.size))), 1
        subjects = plugins.check(plugin, architectures, options, jobs, progress)
    labels = [target.labels() for target in targets]
    settings = {
        "device": str(targets[0].device),
        **{key: "+".join(dict.fromkeys(item[key] for item in labels)) for key in labels[0]},
        "seed": seed,
        "budget": options.budget,
        **(parts._asdict() if parts.size > 1 else {}),
    }
    return Report(kind="plugins", versions=_versions(), settings=settings, subjects=subjects)


def check_checkpoint(**options: Any) -> Report:
    with _progress() as progress:
        subject, settings = checkpoint.check(checkpoint.Options(**options), progress)
    return Report(kind="checkpoint", versions=_versions(), settings=settings, subjects=[subject])


def deliver(report: Report, as_json: bool, page: Path | None) -> int:
    if as_json:
        show_json(json.loads(report.model_dump_json()))
    else:
        terminal.show(report)
    if page is not None:
        from archzoo_conformance.reports import html

        try:
            page.write_text(html.render(report), encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise ArchzooError(f"cannot write {page}: {error.strerror}") from error
    if overall(report.subjects) == "skipped":
        raise ArchzooError(f"nothing could be checked: {next(iter(summary.skips(report)), '')}")
    return 0 if report.passed else 1


@contextmanager
def _progress() -> Iterator[plugins.Progress]:
    with stdout_kept_clear(), terminal.progress() as bar:
        task = bar.add_task("")
        yield lambda done, total, text: bar.update(
            task, completed=done, total=total, description=one_line(text), refresh=True
        )


def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _PACKAGES}
