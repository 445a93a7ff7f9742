"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname, join
from typing import TYPE_CHECKING, Any

from archzoo.checkpoint.discovery import INDEX, WeightFiles, candidates, choose
from archzoo.checkpoint.readers import Readers, reading
from archzoo.checkpoint.text_files import parse_object, read_text
from archzoo.errors import ArchzooError, some

if TYPE_CHECKING:
    from archzoo.checkpoint.hub import Repository

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(\w[^:\\]*\.\w+))?")


class Source:
    """Files by name. From the Hub, each is fetched when it is first asked for."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise ArchzooError(f"the source must be a folder, a file or a hub id, not {source!r}")
        for option, value in ("revision", revision), ("subfolder", subfolder):
            if not isinstance(value, str | None):
                raise ArchzooError(f"{option} must be a string, not {value!r}")
        if not isinstance(token, str | bool | None):
            raise ArchzooError(f"token must be a string or a bool, not {type(token).__name__}")
        if not isinstance(options, Mapping | None):
            raise ArchzooError(f"reader_options must be a mapping, not {type(options).__name__}")
        self.options, self._token = dict(options or {}), token
        self.name = os.fspath(source)
        self.readers = Readers()
        self.hub: Repository | None = None
        self._subfolder = PurePosixPath()
        file: str | None = None
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if os.path.isfile(path):
            self.folder, file = path.parent, path.name
        elif os.path.isdir(path):
            self.folder = path / (subfolder or "")
            if not os.path.isdir(self.folder):
                raise ArchzooError(f"{self.name} has no subfolder {subfolder!r}")
        elif isinstance(source, str) and (found := _HUB_ID.fullmatch(source)):
            from archzoo.checkpoint import hub

            self.hub = hub.Repository(found[1], revision, token)
            self._subfolder = PurePosixPath(subfolder or "", found[2] or "")
            if found[2]:
                self._subfolder, file = self._subfolder.parent, self._subfolder.name
            self.folder = self.hub.folder / self._subfolder
        else:
            raise ArchzooError(f"{self.name}: no such folder or file")
        self.weights_file = None if file == "config.json" else file
        """The weights file or index that the user named, if any."""

    def beside(self, other: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """Another source, with the same token and reader options."""
        return Source(other, revision=revision, token=self._token, options=self.options)

    def names(self, within: str = "") -> list[str]:
        """What the folder, or a folder within it, holds, whether or not it has been fetched."""
        if self.hub is not None:
            paths = map(PurePosixPath, self.hub.names)
            return sorted(path.name for path in paths if path.parent == self._subfolder / within)
        if within and not os.path.isdir(self.folder / within):
            return []
        try:
            return sorted(os.listdir(self.folder / within))
        except OSError as error:
            raise ArchzooError(f"cannot read {self.folder / within}: {error.strerror}") from None

    def find(self, name: str) -> Path | None:
        if self.hub is not None:
            return self.hub.download(str(self._subfolder / name))
        path = self.folder / name
        if os.path.isfile(path):
            return path
        if os.path.islink(path) and not os.path.exists(path):
            raise ArchzooError(
                f"{path} is a link to {os.readlink(path)}, which is gone; "
                "copy the folder again, following links (`cp -rL`)"
            )
        return None

    def find_all(self, names: Sequence[str]) -> list[Path]:
        """Files that must be there. Nothing is fetched unless all of them are."""
        for name in names:
            if not self._has(name):
                raise ArchzooError(f"{name:.200} is missing from {self.name}{self._hint(name)}")
        with ThreadPoolExecutor(1 if self.hub is None else 8) as pool:
            return [path for path in pool.map(self.find, names) if path is not None]

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The files that fit a pattern, which may start with a folder's name: `folder/*.json`."""
        folders = {dirname(pattern) for pattern in patterns} if self._looks_beside else set()
        names = (join(folder, name) for folder in folders for name in self.names(folder))
        return [
            name
            for name in sorted({*names, *self._inside})
            if not basename(name).startswith(".") and any(fnmatchcase(name, p) for p in patterns)
            if name in self._inside or self._has(name)
        ]

    def fetch(self, patterns: Sequence[str]) -> None:
        """Bring every file that matches into `folder`."""
        self.find_all([name for name in self.matching(patterns) if name not in self._inside])

    def text(self, name: str) -> str | None:
        """A text file of the checkpoint, or None if there is no such file."""
        if name in self._inside or not self._looks_beside:
            return self._inside.get(name)
        path = self.find(name)
        return None if path is None else read_text(path)

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON object from the checkpoint, or None if there is no such file."""
        text = self.text(name)
        return None if text is None else parse_object(text, self.folder / name)

    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        if config is not None:
            return config
        if adapter := self.json("adapter_config.json"):
            base = adapter.get("base_model_name_or_path")
            raise ArchzooError(f"{self.name} is an adapter for {base}; name that model instead")
        if self.weights_file is not None and not self.weights_file.endswith(".json"):
            self.readers.of(self.weights_file)
        if self._self_contained():
            self.layout()  # it says why none of them was taken
        raise ArchzooError(f"{self.name} has no config.json{self._hint('config.json')}")

    def layout(self) -> WeightFiles:
        try:
            return choose(self.names(), self.weights_file, self.readers, self.name)
        except ArchzooError as error:
            raise ArchzooError(f"{error}{self._hub_note()}") from None

    def _self_contained(self) -> list[str]:
        """The weights files that hold a config of their own."""
        names = candidates(self.names(), self.readers)
        return [name for name in names if self.readers.holds_files(name)]

    @cached_property
    def _inside(self) -> Mapping[str, str]:
        """The files that the weights file holds. They win over any that lie beside it."""
        if self.weights_file is None and not self._self_contained():
            return {}
        try:
            first = self.layout().files[0]
        except ArchzooError:
            return {}
        if not self.readers.holds_files(first):
            return {}
        files, path = self.readers.of(first).files, self.find_all(self.layout().files)[0]
        assert files is not None
        with reading(path):
            return dict(files(path, self.options))

    @property
    def _looks_beside(self) -> bool:
        """A file that brings its own tokenizer needs nothing from whatever folder it is in."""
        return "tokenizer.json" not in self._inside

    def _has(self, name: str) -> bool:
        if self.hub is None:
            return self.find(name) is not None
        return str(self._subfolder / name) in self.hub.names

    def _hint(self, name: str) -> str:
        """Where a missing file seems to have gone."""
        if self.hub is None:
            deeper = (*self.folder.glob("*/config.json"), *self.folder.glob("*/*/config.json"))
            paths = [path.relative_to(self.folder).as_posix() for path in deeper]
        else:
            paths = [path for path in self.hub.names if path.endswith("/config.json")]
        if name == "config.json" and paths:
            folders = sorted(path.rpartition("/")[0] for path in paths)
            return f"; pass one of its subfolders: {some(folders)}"
        stem = name.rpartition(".")[0].lower()
        alike = [other for other in self.names() if other != name and stem in other.lower()]
        alike = [other for other in alike if not other.endswith(("_config.json", INDEX))]
        if close := get_close_matches(name, alike, 1):
            return f"; it has {close[0]}, which may be unfinished or misnamed"
        return self._hub_note()

    def _hub_note(self) -> str:
        trouble = self.hub and self.hub.trouble
        return f"; only the cache was searched, because of the Hub: {trouble}" if trouble else ""
