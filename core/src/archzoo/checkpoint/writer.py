"""Writing a checkpoint so that it appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from archzoo.errors import BadRequest


@contextmanager
def new_folder(path: Path, source: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `path` if all goes well.

    One that a killed process left behind is cleared by the next.
    """
    try:
        path = path.expanduser().resolve()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadRequest(f"{path} already exists; name a new or empty folder")
        staging = path.with_name(f".{path.name}.archzoo-partial")
        if source.resolve().is_relative_to(staging):
            raise BadRequest(f"{staging} is left from an unfinished conversion, and is no source")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{staging}.lock", timeout=0) as lock:
            try:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                yield staging
                for file in filter(Path.is_file, staging.rglob("*")):
                    file.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
                    with file.open("r+b") as written:
                        os.fsync(written.fileno())
                if path.exists():
                    path.rmdir()
                staging.rename(path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
                with suppress(OSError):
                    os.unlink(lock.lock_file)
    except Timeout:
        raise BadRequest(f"another process is writing {path}") from None
    except (OSError, SafetensorError) as error:
        raise BadRequest(f"cannot write {path}: {error}") from None


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int) -> None:
    """As transformers names them. One shard is in memory at a time."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(shard, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            flush()
            size = 0
        shard[name] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for i, names in enumerate(shards):
        file = f"model-{i + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(i)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
