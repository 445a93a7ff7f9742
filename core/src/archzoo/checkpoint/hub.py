"""One commit of a model on the Hugging Face Hub."""

from pathlib import Path
from typing import NoReturn

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from archzoo.errors import ArchzooError

_TIMEOUT = 10


class Repository:
    """Its files are fetched one by one. Without the Hub, those in the cache are all there is."""

    def __init__(self, name: str, revision: str | None, token: str | bool | None) -> None:
        self._name, self._token = name, token
        self._ref: str | None = revision or "main"
        self.trouble: str | None = None
        """Why the cache is standing in for the Hub, if it is."""
        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        try:
            info = HfApi().model_info(name, revision=revision, token=token, timeout=_TIMEOUT)
        except Exception as error:
            self.trouble = _reason(error)
            self.folder = _snapshot(cache, revision or "main") or self._refuse(error)
            found = (path for path in self.folder.rglob("*") if path.is_file())
            self.names = {path.relative_to(self.folder).as_posix() for path in found}
        else:
            self.folder = cache / "snapshots" / str(info.sha)
            self.names = {file.rfilename for file in info.siblings or ()}

    def download(self, name: str) -> Path | None:
        if name not in self.names:
            return None
        if self.trouble is not None:
            return self.folder / name
        try:
            if self._ref is not None:  # this tells the cache which commit to use offline
                hf_hub_download(self._name, name, revision=self._ref, token=self._token)
                self._ref = None
            commit = self.folder.name
            return Path(hf_hub_download(self._name, name, revision=commit, token=self._token))
        except Exception as error:
            self._refuse(error, name)

    def _refuse(self, error: Exception, what: str = "it") -> NoReturn:
        raise ArchzooError(
            f"{self._name} is not a local folder, and the Hub did not give {what}: {_reason(error)}"
        ) from error


def _snapshot(cache: Path, revision: str) -> Path | None:
    try:
        ref = cache / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        folder = cache / "snapshots" / commit
        return folder if commit.isalnum() and folder.is_dir() else None
    except (OSError, ValueError):
        return None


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
    first_line = str(error).strip().partition("\n")[0]
    if any(base.__name__ == "TransportError" for base in type(error).__mro__):
        return f"it cannot be reached ({first_line}); check the network, or HF_ENDPOINT"
    return f"{type(error).__name__}: {first_line}"
