"""`archzoo new`: a plugin package that works, ready to be changed into another architecture."""

import re
import shlex
import shutil
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

import archzoo
from archzoo import ArchzooError
from archzoo.cli.terminal import show, stdout_kept_clear

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "init.py": "src/$module/__init__.py",
    "model.py": "src/$module/model.py",
    "references.py": "src/$module/references.py",
    "py.typed": "src/$module/py.typed",
    "test.py": "tests/test_conformance.py",
}


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the plugin and its model_type.")],
    parent: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to put the package.")
    ] = Path(),
) -> None:
    """Write the plugin package DIR/archzoo-NAME, with a working architecture to start from."""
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
    }
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ArchzooError(f"{folder} exists already; it was left as it is")
        _require_free(name, values["model_type"])
        _write(folder, values)
    except OSError as error:
        raise ArchzooError(f"cannot write {folder}: {error.strerror}") from error
    show(f"Wrote {folder}. Next:\n")
    show(f"  pip install -e {shlex.quote(str(folder.absolute()))}")
    show(f"  archzoo check --plugin {name}")


def _require_free(name: str, model_type: str) -> None:
    """Once installed, the package must not displace or contest anything."""
    if any(metadata.distributions(name=f"archzoo-{name}")):
        raise ArchzooError(f"archzoo-{name} is installed already; choose another name")
    with stdout_kept_clear():
        found = archzoo.architectures().values()
    for item in found:
        if name == item.plugin or model_type == item.model_type:
            raise ArchzooError(f"{name!r} is taken by the plugin {item.plugin!r}; choose another")


def _write(folder: Path, values: dict[str, str]) -> None:
    templates = resources.files(__name__) / "template"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for source, target in _FILES.items():
            text = (templates / f"{source}.in").read_text(encoding="utf-8")
            path = folder / Template(target).substitute(values)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(values), encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
