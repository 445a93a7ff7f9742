"""The tensors of one set of safetensors files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, some

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class StoredTensor(NamedTuple):
    """A tensor's header; `read` fetches its data."""

    name: str
    shape: tuple[int, ...]
    dtype_name: str
    file: Any

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is an ordinary float, which can be cast without losing a scale."""
        return _FLOATS.get(self.dtype_name)

    def read(self) -> Tensor:
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor


@contextmanager
def open_tensors(source: Source) -> Iterator[dict[str, StoredTensor]]:
    """Every stored tensor by name. As in transformers, a single file wins over an index."""
    with ExitStack() as stack:
        tensors = {}
        for path, listed in _files(source).items():
            file = stack.enter_context(_open(path))
            held = file.keys()
            if lacking := set(listed or ()) - set(held):
                raise ArchzooError(
                    f"{INDEX} puts {some(sorted(lacking))} in {path}, which lacks it"
                )
            for name in held:
                # The index decides between copies; what it omits must still be accounted for.
                if name not in tensors or name in (listed or ()):
                    header = file.get_slice(name)
                    shape = tuple(header.get_shape())
                    tensors[name] = StoredTensor(name, shape, header.get_dtype(), file)
        yield tensors


def _files(source: Source) -> dict[Path, set[str] | None]:
    """Each file, with the names that the index puts in it."""
    named = source.weights_file
    if named is not None and not named.endswith(".json"):
        return {source.folder / named: None}
    if named is None and (single := source.find(SINGLE)):
        return {single: None}
    index = source.json(named or INDEX)
    if index is None:
        others = sorted(
            path.name
            for path in source.folder.iterdir()
            if path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".gguf")
        )
        found = f"; it has {some(others)}" if others else ""
        raise ArchzooError(f"{source.name} has neither {SINGLE} nor {INDEX}{found}")
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ArchzooError(f"{INDEX} needs a weight_map from tensor names to file names")
    listed: dict[str, set[str]] = {}
    for name, file in places.items():
        listed.setdefault(file, set()).add(name)
    files: dict[Path, set[str] | None] = {}
    for file, names in listed.items():
        place = PurePosixPath(file.replace("\\", "/"))
        if place.is_absolute() or ".." in place.parts or ":" in file:
            raise ArchzooError(f"{INDEX} names {file!r}, which is outside the checkpoint")
        path = source.find(str(place))
        if path is None:
            raise ArchzooError(f"{INDEX} names {file}, which is missing from {source.name}")
        files[path] = names
    return files


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        with path.open("rb") as file:
            pointer = file.read(64).startswith(b"version https://git-lfs")
        if pointer:
            raise ArchzooError(f"{path} is a Git LFS pointer; run `git lfs pull`") from None
        raise ArchzooError(f"{path} is cut short or is not a safetensors file: {error}") from None
    except OSError as error:
        raise ArchzooError(f"cannot read {path}: {error}") from None
