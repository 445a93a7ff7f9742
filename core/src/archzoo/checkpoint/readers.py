"""Choosing the reader of a weights file by its suffix, and wrapping its errors."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from archzoo.checkpoint import pytorch_files, safetensors_files
from archzoo.checkpoint.text_files import diagnose
from archzoo.errors import ArchzooError, BadCheckpoint, Unsupported
from archzoo.registry import plugins
from archzoo.registry.reader import Reader


@plugins.hookimpl
def archzoo_readers() -> list[Reader]:
    return [
        Reader(suffixes=[".safetensors"], tensors=safetensors_files.tensors),
        Reader(suffixes=[".bin", ".pt", ".pth", ".ckpt"], tensors=pytorch_files.tensors),
    ]


class Readers:
    """The installed readers, core's first."""

    def __init__(self) -> None:
        self._claims: dict[str, list[Reader]] = {}
        for reader in plugins.readers(sys.modules[__name__]):
            for suffix in reader.suffixes:
                self._claims.setdefault(suffix.lower(), []).append(reader)
        self.suffixes = list(self._claims)

    def suffix(self, name: str) -> str | None:
        return max((s for s in self.suffixes if name.lower().endswith(s)), key=len, default=None)

    def of(self, name: str) -> Reader:
        suffix = self.suffix(name)
        if suffix is None:
            raise Unsupported(f"no reader takes {name}; {self.installed()}")
        reader, *others = self._claims[suffix]
        if others:
            names = " and ".join(repr(item.plugin) for item in (reader, *others))
            raise Unsupported(f"the plugins {names} each read {suffix} files; uninstall one")
        return reader

    def holds_files(self, name: str) -> bool:
        return any(reader.files for reader in self._claims.get(self.suffix(name) or "", ()))

    def installed(self) -> str:
        catalog = plugins.architectures()
        failures = "".join(f"; note that {catalog._failure(name)}" for name in catalog.failures)
        return f"the installed readers take {', '.join(self.suffixes)}{failures}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever a reader raises becomes an error that names the file, and its damage if known."""
    try:
        yield
    except Exception as error:
        if damage := diagnose(path):
            raise BadCheckpoint(f"{path} {damage}") from error
        if isinstance(error, ArchzooError):
            raise
        detail = re.sub(r"\s+", " ", f"{type(error).__name__}: {error}")
        raise BadCheckpoint(f"cannot read {path}: {detail:.300}") from error
