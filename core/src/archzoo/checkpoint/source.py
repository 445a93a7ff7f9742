"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from archzoo.checkpoint.discovery import INDEX, WeightFiles, candidates, choose, inner_path
from archzoo.checkpoint.foreign import refuse_foreign
from archzoo.checkpoint.readers import Readers, reading
from archzoo.checkpoint.text_files import parse_object, read_text
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, some

if TYPE_CHECKING:
    from archzoo.checkpoint.hub import Repository

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(\w[^:\\]*\.\w+))?")
_WEIGHTS_KEY = "transformers_weights"
_VERL_CONFIG = "huggingface"
"""The subfolder in which verl keeps the config, one level below the weights."""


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
            raise BadRequest(f"the source must be a folder, a file or a hub id, not {source!r}")
        for option, value in ("revision", revision), ("subfolder", subfolder):
            if not isinstance(value, str | None):
                raise BadRequest(f"{option} must be a string, not {value!r}")
        if not isinstance(token, str | bool | None):
            raise BadRequest(f"token must be a string or a bool, not {type(token).__name__}")
        if not isinstance(options, Mapping | None):
            raise BadRequest(f"reader_options must be a mapping, not {type(options).__name__}")
        self.options, self._token = dict(options or {}), token
        self.name = os.fspath(source)
        flags = {"--revision": revision, "--subfolder": subfolder}
        self.arguments = [self.name, *(f"{flag}={v}" for flag, v in flags.items() if v)]
        """What names it on the command line."""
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
                raise BadRequest(f"{self.name} has no subfolder {subfolder!r}")
        elif isinstance(source, str) and (found := _HUB_ID.fullmatch(source)):
            from archzoo.checkpoint import hub

            self.hub = hub.Repository(found[1], revision, token)
            self._subfolder = PurePosixPath(subfolder or "", found[2] or "")
            if found[2]:
                self._subfolder, file = self._subfolder.parent, self._subfolder.name
            self.folder = self.hub.folder / self._subfolder
        else:
            raise BadCheckpoint(f"{self.name}: no such folder or file")
        self.named_file = None if file == "config.json" else file
        """The weights file or index that the user named, if any."""

    def beside(self, other: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """Another source, with the same token and reader options."""
        return Source(other, revision=revision, token=self._token, options=self.options)

    @cached_property
    def weights_file(self) -> str | None:
        """The weights file or index that the user named, or else that config.json names."""
        if self.named_file is not None:
            return self.named_file
        path = self.find("config.json")
        if path is None or _WEIGHTS_KEY not in (text := read_text(path)):
            return None
        stated = parse_object(text, path).get(_WEIGHTS_KEY)
        if not isinstance(stated, str | None):
            raise BadCheckpoint(f"{path}: {_WEIGHTS_KEY} must be a file name, not {stated!r:.80}")
        name = None if stated is None else inner_path(stated, f"{path}'s {_WEIGHTS_KEY}")
        if name is not None and not self._has(name):
            raise BadCheckpoint(
                f"{name:.200} is missing from {self.name}, though config.json's {_WEIGHTS_KEY} "
                "names it; to load the weights that are there, name their file or remove that key"
            )
        return name

    def names(self, subfolder: str = "") -> list[str]:
        """What the folder or one of its subfolders holds, whether or not it has been fetched."""
        if self.hub is not None:
            wanted = PurePosixPath(posixpath.normpath(self._subfolder / subfolder))
            paths = map(PurePosixPath, self.hub.names)
            return sorted(path.name for path in paths if path.parent == wanted)
        folder = self.folder / subfolder
        try:
            return [] if subfolder and not folder.is_dir() else sorted(os.listdir(folder))
        except OSError as error:
            raise BadCheckpoint(f"cannot read {folder}: {error.strerror}") from None

    def find(self, name: str) -> Path | None:
        if self.hub is not None:
            return self.hub.download(str(self._subfolder / name))
        path = self.folder / name
        if os.path.isfile(path):
            return path
        if os.path.islink(path) and not os.path.exists(path):
            raise BadCheckpoint(
                f"{path} is a link to {os.readlink(path)}, which is gone; "
                "copy the folder again, following links (`cp -rL`)"
            )
        return None

    def find_all(self, names: Sequence[str]) -> list[Path]:
        """Files that must be there. Nothing is fetched unless all of them are."""
        for name in names:
            if not self._has(name):
                raise BadCheckpoint(f"{name:.200} is missing from {self.name}{self._hint(name)}")
        with ThreadPoolExecutor(1 if self.hub is None else 8) as pool:
            return [path for path in pool.map(self.find, names) if path is not None]

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The files that match a glob. Only a pattern that names a subfolder looks into it."""
        found = set()
        for pattern in patterns:
            subfolder, glob = posixpath.split(pattern)
            on_disk = self.names(subfolder) if self._reads_folder else []
            for name in {*(posixpath.join(subfolder, own) for own in on_disk), *self._embedded}:
                parent, own = posixpath.split(name)
                if parent == subfolder and not own.startswith(".") and fnmatchcase(own, glob):
                    found.add(name)
        return [name for name in sorted(found) if name in self._embedded or self._has(name)]

    def fetch(self, patterns: Sequence[str]) -> None:
        """Bring every file that matches into `folder`."""
        self.find_all([name for name in self.matching(patterns) if name not in self._embedded])

    def text(self, name: str) -> str | None:
        """A text file of the checkpoint, or None if there is no such file."""
        if name in self._embedded or not self._reads_folder:
            return self._embedded.get(name)
        path = self.find(name)
        return None if path is None else read_text(path)

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON object from the checkpoint, or None if there is no such file."""
        text = self.text(name)
        return None if text is None else parse_object(text, self.folder / name)

    def config(self) -> dict[str, Any]:
        """config.json, less the key that names the weights file, which a copy must not inherit."""
        config = self.json("config.json")
        if config is not None:
            config.pop(_WEIGHTS_KEY, None)
            return config
        if adapter := self.json("adapter_config.json"):
            base = adapter.get("base_model_name_or_path")
            raise BadRequest(f"{self.name} is an adapter for {base}; name that model instead")
        if self.named_file is not None and not self.named_file.endswith(".json"):
            self.readers.of(self.named_file)
        if self._self_contained():
            self.layout()  # it says why none of them was taken
        subfolders = self._model_subfolders()
        if not any(candidates(self.names(subfolder), self.readers) for subfolder in subfolders):
            verl = [posixpath.dirname(s) for s in subfolders if s.endswith(_VERL_CONFIG)]
            for subfolder in "", *verl:
                self._refuse_foreign(subfolder)
        hint = f"; pass one of its subfolders: {some(subfolders)}" if subfolders else None
        raise BadCheckpoint(f"{self.name} has no config.json{hint or self._hint('config.json')}")

    def layout(self) -> WeightFiles:
        """The files that hold the weights."""
        named = self.weights_file
        try:
            return choose(self.names(), named, self.readers, self.name)
        except ArchzooError as error:
            if self.folder.name == _VERL_CONFIG:
                self._refuse_foreign("..")
            raise type(error)(f"{error}{self._hub_note()}") from None

    def _refuse_foreign(self, subfolder: str) -> None:
        folder = self.folder if self.hub is None else self.hub.name / self._subfolder
        refuse_foreign(self.names(subfolder), os.path.normpath(folder / subfolder))

    def _model_subfolders(self) -> list[str]:
        """The subfolders that have a config.json; of a local folder, two levels deep."""
        if self.hub is None:
            found = (*self.folder.glob("*/config.json"), *self.folder.glob("*/*/config.json"))
            return sorted(path.parent.relative_to(self.folder).as_posix() for path in found)
        parents = (PurePosixPath(n).parent for n in self.hub.names if n.endswith("/config.json"))
        below = (parent for parent in parents if parent.is_relative_to(self._subfolder))
        return sorted(str(parent.relative_to(self._subfolder)) for parent in below)

    def _self_contained(self) -> list[str]:
        """The weights files that hold a config of their own."""
        names = candidates(self.names(), self.readers)
        return [name for name in names if self.readers.holds_files(name)]

    @cached_property
    def _embedded(self) -> Mapping[str, str]:
        """The files that the weights file holds. They take precedence over the folder's."""
        if self.named_file is None and not self._self_contained():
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
    def _reads_folder(self) -> bool:
        """A file that brings its own tokenizer needs nothing from whatever folder it is in."""
        return "tokenizer.json" not in self._embedded

    def _has(self, name: str) -> bool:
        if self.hub is None:
            return self.find(name) is not None
        return str(self._subfolder / name) in self.hub.names

    def _hint(self, name: str) -> str:
        """The end of the error about a missing file."""
        stem = name.rpartition(".")[0].lower()
        alike = [other for other in self.names() if other != name and stem in other.lower()]
        alike = [other for other in alike if not other.endswith(("_config.json", INDEX))]
        if close := get_close_matches(name, alike, 1):
            return f"; it has {close[0]}, which may be unfinished or misnamed"
        return self._hub_note()

    def _hub_note(self) -> str:
        outage = self.hub and self.hub.outage
        return f"; only the cache was searched, because of the Hub: {outage}" if outage else ""
