"""`archzoo new`: a plugin package to start from. Nothing heavy is imported until it runs."""

import re
import shlex
import shutil
from importlib import metadata, resources
from pathlib import Path
from string import Template
from textwrap import TextWrapper
from typing import Annotated

import typer

import archzoo
from archzoo import ArchzooError
from archzoo.cli.terminal import show, stdout_kept_clear
from archzoo_conformance.errors import Skip

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "init.py": "src/$module/__init__.py",
    "py.typed": "src/$module/py.typed",
    "test.py": "tests/test_conformance.py",
}
_LLAMA_STYLE = {
    "README.md": "README.md",
    "model.py": "src/$module/model.py",
    "references.py": "src/$module/references.py",
}


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The plugin's name.")],
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="MODEL_TYPE",
            help="Start a port of this family of transformers'.",
            show_default=False,
        ),
    ] = None,
    parent: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to put the package.")
    ] = Path(),
) -> None:
    """Write the plugin package DIR/archzoo-NAME.

    With --from, it has that family's config, tiny examples and weight map, and the model of the
    nearest installed family. Without, it is a Llama-style model whose model_type is NAME.
    """
    name = re.sub(r"^archzoo[-_]", "", name)
    if not _NAME.fullmatch(name) or len(name) > 40:
        raise ArchzooError(
            f"{name!r} cannot name a plugin: use up to 40 letters and digits, a letter first, "
            "with - or _ between words"
        )
    folder = parent.expanduser() / f"archzoo-{name}"
    words = re.split("[-_]", name)
    values = {
        "name": name,
        "model_type": "_".join(words).lower(),
        "module": "_".join(["archzoo", *words]).lower(),
        "Class": "".join(word[0].upper() + word[1:] for word in words),
        "version": archzoo.__version__.rpartition(".")[0],
        "requires": "",
    }
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ArchzooError(f"{folder} exists already; it was left as it is")
        _require_free(name, values["model_type"] if source is None else None)
        notes: list[str] = []
        if source is None:
            files = _filled(_FILES | _LLAMA_STYLE, values)
        else:
            files, notes = _ported(source, values)
        _write(folder, files)
    except OSError as error:
        raise ArchzooError(f"cannot write {folder}: {error.strerror}") from error
    for note in notes:
        show(note)
    show("\n" * bool(notes) + f"Wrote {folder}. Next:\n")
    show(f"  pip install -e {shlex.quote(str(folder.absolute()))}")
    show(f"  archzoo check --plugin {name}")


def _require_free(name: str, model_type: str | None) -> None:
    """Once installed, the package must not displace or contest anything."""
    if any(metadata.distributions(name=f"archzoo-{name}")):
        raise ArchzooError(f"archzoo-{name} is installed already; choose another name")
    with stdout_kept_clear():
        found = archzoo.architectures().values()
    for item in found:
        if name == item.plugin or model_type == item.model_type:
            raise ArchzooError(f"{name!r} is taken by the plugin {item.plugin!r}; choose another")


def _ported(source: str, values: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The package's files, and what to tell the author."""
    from archzoo_conformance.scaffold.port import port

    try:
        with stdout_kept_clear():
            made = port(source, values["module"], archzoo.architectures())
    except Skip as error:
        raise ArchzooError(f"cannot start from {source!r}: {error}") from error
    todo = [f"- {item}" for item in made.todo]
    values = values | {
        "model_type": made.model_type,
        "Class": made.prefix,
        "requires": "".join(f', "{name}"' for name in made.requires),
        "findings": _wrapped([" ".join(made.findings)]),
        "todo": _wrapped([*todo, "- Whatever `archzoo check` then finds"], "  "),
    }
    files = _filled(_FILES | {"README.port.md": "README.md"}, values)
    files |= {f"src/{values['module']}/{name}": text for name, text in made.sources.items()}
    return files, [*made.findings, *["\nLeft to do:"] * bool(todo), *todo]


def _wrapped(paragraphs: list[str], indent: str = "") -> str:
    wrapper = TextWrapper(100, subsequent_indent=indent, break_long_words=False)
    return "\n".join(map(wrapper.fill, paragraphs))


def _filled(templates: dict[str, str], values: dict[str, str]) -> dict[str, str]:
    folder = resources.files(__name__) / "template"
    texts = {
        path: (folder / f"{n}.in").read_text(encoding="utf-8") for n, path in templates.items()
    }
    return {
        Template(path).substitute(values): Template(text).substitute(values)
        for path, text in texts.items()
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
