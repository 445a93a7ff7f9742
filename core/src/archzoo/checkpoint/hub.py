"""One commit of a model on the Hugging Face Hub."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from huggingface_hub import HfApi, ModelInfo, constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    hf_raise_for_status,
    http_backoff,
)

from archzoo.errors import BadCheckpoint

T = TypeVar("T")
_TIMEOUT = 10
_TRANSIENT = 408, 429, 500, 502, 503, 504
_WAITS = 1, 2, 4
"""Seconds before each retry, for the requests that huggingface_hub does not retry."""


class Repository:
    """Files are downloaded on demand. If the Hub is unavailable, the cached snapshot is used."""

    def __init__(self, name: str, revision: str | None, token: str | bool | None) -> None:
        self.name, self._token = name, token
        self._ref: str | None = revision or "main"
        self.outage: str | None = None
        """Why the cache is used in place of the Hub, if it is."""
        cached = _cached_snapshot(name, revision)
        try:
            info = self._info(revision, cached is not None)
        except Exception as error:
            self.outage = _reason(error)
            self.folder = cached or self._refuse(error)
            found = (path for path in self.folder.rglob("*") if path.is_file())
            self.names = {path.relative_to(self.folder).as_posix() for path in found}
        else:
            cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
            self.folder = cache / "snapshots" / str(info.sha)
            self.names = {file.rfilename for file in info.siblings or ()}

    def download(self, name: str) -> Path | None:
        if name not in self.names:
            return None
        if self.outage is not None:
            return self.folder / name
        fetch = partial(hf_hub_download, self.name, name, token=self._token)
        try:
            if self._ref is not None:  # this tells the cache which commit to use offline
                _retried(partial(fetch, revision=self._ref), _WAITS)
                self._ref = None
            return Path(str(_retried(partial(fetch, revision=self.folder.name), _WAITS)))
        except Exception as error:
            self._refuse(error, name)

    def _info(self, revision: str | None, cached: bool) -> ModelInfo:
        """A rate limit can last minutes, so only a model that is not cached waits for its end."""
        ask = partial(
            HfApi().model_info, self.name, revision=revision, token=self._token, timeout=_TIMEOUT
        )
        if cached:
            return _retried(ask, _WAITS[:1])
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            if not _is_transient(error):
                raise
            request = error.response.request
        url, headers = str(request.url), dict(request.headers)
        response = http_backoff(
            "GET", url, retry_on_status_codes=_TRANSIENT, headers=headers, timeout=_TIMEOUT
        )
        hf_raise_for_status(response)
        return ModelInfo(**response.json())  # type: ignore[no-untyped-call]

    def _refuse(self, error: Exception, what: str = "it") -> NoReturn:
        raise BadCheckpoint(
            f"{self.name} is not a local folder, and the Hub did not give {what}: {_reason(error)}"
        ) from error


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """It may be partial: no file is asked for, since a load needs only some of a model's files."""
    try:
        folder = snapshot_download(
            name, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _retried(request: Callable[[], T], waits: Sequence[float]) -> T:
    for wait in waits:
        try:
            return request()
        except OSError as error:
            if not _is_transient(error) and not _is_transient(error.__cause__):
                raise
        time.sleep(wait)
    return request()


def _is_transient(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _TRANSIENT


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on huggingface.co and pass a token"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private and needs a token"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "offline mode is on (HF_HUB_OFFLINE)"
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _reason(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _TRANSIENT:
        return f"it keeps answering with HTTP {error.response.status_code}; try again later"
    first_line = str(error).strip().partition("\n")[0]
    if any(base.__name__ == "TransportError" for base in type(error).__mro__):
        return f"it cannot be reached ({first_line}); check the network, or HF_ENDPOINT"
    return f"{type(error).__name__}: {first_line}"
