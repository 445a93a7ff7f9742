"""Write the table in docs/architectures.md from the registry and a conformance run.

archzoo check --json | python scripts/architecture_table.py
"""

import ast
import inspect
import json
import re
import statistics
import sys
from collections import Counter
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import archzoo
from archzoo import Architecture
from archzoo.checkpoint.source import Source
from archzoo.explain.report import explain
from archzoo.registry import wrappers
from archzoo_conformance.results import Report, Subject

ROOT = Path(__file__).resolve().parents[1]
DOCUMENT = ROOT / "docs" / "architectures.md"
GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)
COLUMNS = (
    *("Plugin", "Family", "Also loads", "Lines", "Builds on", "Launches"),
    *("Reference", "Suite", "Published checkpoint"),
)


@cache
def shipped() -> dict[str, Architecture]:
    """This repository's architectures by plugin, whatever else is installed."""
    plugins = {path.name for path in (ROOT / "plugins").iterdir()}
    found = [pair for pair in archzoo.architectures().items() if pair[1].plugin in plugins]
    return dict(sorted(found, key=lambda pair: pair[1].plugin))


def row(architecture: Architecture, subject: Subject) -> str:
    """Only the first row of a plugin names it."""
    own, shared = sources(architecture)
    plugin, file = architecture.plugin, "/".join(own[0].parts[-2:])
    first = next(item for item in shipped().values() if item.plugin == plugin)
    cells = [
        f"**{plugin}**" if first.model_type == architecture.model_type else "",
        f"[`{architecture.model_type}`](../plugins/{plugin}/src/{file})",
        ", ".join([*architecture.model_types, *wrappers.around(architecture.model_type)]),
        str(lines(own)),
        ", ".join(dict.fromkeys(_name(path, own[0]) for path in shared)),
        launches(architecture),
        reference(subject),
        subject.status,
        ", ".join(f"`{name}`" for name in architecture.checked_on),
    ]
    return f"| {' | '.join(cells)} |"


def sources(architecture: Architecture) -> tuple[list[Path], list[Path]]:
    """Its module with the files that it alone imports; and the files that it shares."""
    module = _module(architecture)
    theirs = {path for other, paths in _files().items() if other != module for path in paths}
    used = _imports(module)
    return [module, *(p for p in used if p not in theirs)], [p for p in used if p in theirs]


def lines(files: list[Path]) -> int:
    return sum(len(path.read_text().splitlines()) for path in files)


def launches(architecture: Architecture) -> str:
    """What `archzoo explain` counts in the last block of the first example."""
    config = {"model_type": architecture.model_type, **architecture.examples[0]}
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        schedule = explain(Source(folder), architecture.plugin, "bfloat16", None).schedule
    return str(len([stage for stage in schedule if stage.blocks][-1].launches))


def reference(subject: Subject) -> str:
    name = subject.references[0]
    if twin := re.match(r"twin on (\w+)ForCausalLM", name):
        return f"twin on {twin[1]}"
    return "plain torch" if name.startswith("plain torch") else "transformers"


def summary(report: Report, subjects: Mapping[str, Subject]) -> str:
    results = [result for name in shipped() for result in subjects[name].results]
    counts = Counter(result.status for result in results if result.check != "backends")
    exact = [r.measures.max_error for r in results if r.measures and r.dtype == "float32"]
    median = statistics.median(lines(sources(item)[0]) for item in shipped().values())
    return (
        f"{len(shipped())} architectures, with a median of {median:g} lines. "
        f"The run: device {report.settings['device']}, backend {report.settings['backend']},\n"
        f"torch {report.versions['torch']}, transformers {report.versions['transformers']}; "
        f"{counts['passed']} cases passed, {counts['failed']} failed and {counts['skipped']} were "
        f"skipped.\nThe largest error of any logit in float32 was {max(exact):.1e}.\n"
    )


@cache
def _files() -> dict[Path, list[Path]]:
    """For each architecture's module, itself and what it imports."""
    return {module: [module, *_imports(module)] for module in map(_module, shipped().values())}


def _module(architecture: Architecture) -> Path:
    return Path(inspect.getfile(architecture.entry_class))


def _imports(module: Path) -> list[Path]:
    """The plugins' files that a module imports, directly or not, but for the examples."""
    found = [module]
    for path in found:
        found += [other for other in _direct_imports(path) if other not in found]
    return found[1:]


@cache
def _direct_imports(module: Path) -> list[Path]:
    names = []
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("archzoo_"):
            package, _, inner = node.module.partition(".")
            own = [inner] if inner else [alias.name for alias in node.names]
            names += [f"{package}.{name}" for name in own if name != "examples"]
    specs = map(find_spec, dict.fromkeys(names))
    return [Path(spec.origin) for spec in specs if spec and spec.origin]


def _name(file: Path, beside: Path) -> str:
    """Another plugin is named in place of its files."""
    package = next(folder for folder in file.parents if folder.parent.name == "src")
    if package in beside.parents:
        return file.relative_to(package).as_posix()
    return f"*{package.name.removeprefix('archzoo_')}*"


def main() -> None:
    report = Report.model_validate_json(sys.stdin.read())
    subjects = {subject.name: subject for subject in report.subjects}
    table = [f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|"]
    table += [row(item, subjects[name]) for name, item in shipped().items()]
    text = "\n".join([*table, "", summary(report, subjects)])
    DOCUMENT.write_text(GENERATED.sub(lambda _: text, DOCUMENT.read_text()))


if __name__ == "__main__":
    main()
