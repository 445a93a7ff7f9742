"""The reader of safetensors files."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from archzoo.checkpoint.upload import uploader
from archzoo.errors import BadCheckpoint
from archzoo.registry.reader import StoredTensor

MAX_HEADER = 100_000_000
"""In bytes. It is the format's own limit."""
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class _Data:
    """One tensor's bytes: mapped for the CPU, or streamed to a GPU."""

    file: Any
    path: Path
    name: str
    start: int
    entry: dict[str, Any]
    only: slice | None = None
    """If set, just these rows."""

    def __call__(self) -> Tensor:
        try:
            tensor: Tensor = self.file.get_tensor(self.name)
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise BadCheckpoint(f"cannot read {self.name} from {self.path}: {error}") from None
        return tensor if self.only is None else tensor[self.only]

    def rows(self, only: slice) -> "_Data":
        return replace(self, only=only)

    def upload(self, device: torch.device) -> Tensor:
        (begin, end), dtype = self.entry["data_offsets"], DTYPES.get(self.entry["dtype"])
        if dtype is None or begin == end or not hasattr(os, "preadv"):
            return self().to(device)
        shape = self.entry["shape"]
        if (only := self.only) is not None:
            row, shape = (end - begin) // shape[0], [only.stop - only.start, *shape[1:]]
            begin, end = begin + only.start * row, begin + only.stop * row
        data = uploader(device).read(self.path, self.start + begin, end - begin)
        return data.view(dtype).view(shape)


def tensors(path: Path, options: Mapping[str, Any]) -> Iterator[StoredTensor]:
    with path.open("rb") as raw:
        length, size = int.from_bytes(raw.read(8), "little"), path.stat().st_size
        if MAX_HEADER < length < size:
            raise BadCheckpoint(
                f"{path} has a header of {length:,} bytes; the limit is {MAX_HEADER:,}"
            )
        try:
            file = safe_open(path, framework="pt")  # it checks the header against the file's size
        except SafetensorError as error:
            raise BadCheckpoint(
                f"{path} ({size:,} bytes) is cut short or is not a safetensors file; "
                f"fetch it again ({error})"
            ) from None
        header = json.loads(raw.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        data = _Data(file, path, name, 8 + length, entry)
        yield StoredTensor(name, tuple(entry["shape"]), entry["dtype"], data)


def saved_by_mlx(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    try:
        return (safe_open(path, framework="pt").metadata() or {}).get("format") == "mlx"
    except SafetensorError:  # another plugin's reader took it
        return False
