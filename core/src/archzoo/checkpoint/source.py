"""A checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from archzoo.errors import ArchzooError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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
        self.options = dict(options or {})
        self.name = os.fspath(source)
        self.weights_file: str | None = None
        """The one weights file that the user named, if any."""
        self._hub: dict[str, Any] | None = None
        path = Path(os.path.expanduser(source))
        if os.path.isfile(path):
            if path.name != "config.json":
                self.weights_file = path.name
            self.folder = path.parent
        elif os.path.isdir(path):
            self.folder = path / (subfolder or "")
        elif isinstance(source, str) and _HUB_ID.fullmatch(source):
            self._hub = {"revision": revision, "subfolder": subfolder, "token": token}
            config = self._download("config.json")
            if config is None:
                raise ArchzooError(f"{self.name} has no config.json")
            self.folder = config.parent
            # Every later file comes from the same commit, and from the cache if it is there.
            self._hub["revision"] = config.parents[len(Path(subfolder or "").parts)].name
        else:
            raise ArchzooError(f"{self.name}: no such folder or file")

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        if os.path.isfile(path):
            return path
        return None if self._hub is None else self._download(name)

    def fetch(self, patterns: Sequence[str]) -> None:
        """Bring every file that matches into `folder`."""
        if self._hub is None:
            return
        from huggingface_hub import constants, snapshot_download

        if constants.HF_HUB_OFFLINE:
            return
        options = dict(self._hub)
        prefix = f"{subfolder}/" if (subfolder := options.pop("subfolder")) else ""
        try:
            snapshot_download(self.name, allow_patterns=[prefix + p for p in patterns], **options)
        except Exception as error:
            raise self._hub_error(error) from error

    def json(self, name: str) -> dict[str, Any] | None:
        """A JSON object from the checkpoint, or None if there is no such file."""
        path = self.find(name)
        if path is None:
            return None
        try:
            value = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ArchzooError(f"{path} is not readable JSON: {error}") from None
        if not isinstance(value, dict):
            raise ArchzooError(f"{path} must hold a JSON object, not {type(value).__name__}")
        return value

    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        if config is not None:
            return config
        if adapter := self.json("adapter_config.json"):
            base = adapter.get("base_model_name_or_path")
            raise ArchzooError(f"{self.name} is an adapter for {base}; merge it into that model")
        raise ArchzooError(f"{self.folder} has no config.json")

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        assert self._hub is not None
        try:
            return Path(hf_hub_download(self.name, name, **self._hub))
        except errors.LocalEntryNotFoundError as error:
            if name == "config.json":
                raise self._hub_error(error) from error
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise self._hub_error(error) from error

    def _hub_error(self, error: BaseException) -> ArchzooError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            reason = "it is gated; accept its terms on huggingface.co and pass a token"
        elif isinstance(error, errors.RevisionNotFoundError):
            reason = "it has no such revision"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = "there is no such model, or it is private and needs a token"
        elif isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            return self._hub_error(error.__cause__)
        else:
            first_line = str(error).strip().partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line}"
        return ArchzooError(
            f"{self.name} is not a local folder, and the Hub did not give it: {reason}"
        )
