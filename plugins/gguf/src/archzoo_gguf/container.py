"""A GGUF file's metadata and table of tensors.

`gguf.GGUFReader` takes many seconds over a vocabulary and believes every length that it reads, so
the header is parsed here.
"""

import mmap
import re
import struct
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from archzoo import BadCheckpoint, Unsupported

MAX_HEADER, MAX_ITEMS = 100_000_000, 2_000_000
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SPLIT = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


class Entry(NamedTuple):
    """One tensor. `data` has its shape, but for the last axis, which counts bytes."""

    path: Path
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


class Contents(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def decimal(value: Any) -> Any:
    """A float32 as the decimal that it was rounded from, such as 1e-6. Other values stay."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def read(path: Path) -> Contents:
    """The whole model, of which the file may be one split."""
    paths = [path]
    if split := _SPLIT.fullmatch(path.name):
        numbers = range(1, int(split[2]) + 1)
        paths = [path.with_name(f"{split[1]}-{n:05}-of-{split[2]}{split[3]}") for n in numbers]
    first, *rest = map(_read_one, paths)
    if (count := first.metadata.get("split.count") or 1) != len(paths):
        raise BadCheckpoint(
            f"{path} is one of {count} splits, which must keep their names (-00001-of-{count:05})"
        )
    for other in rest:
        if twice := first.entries.keys() & other.entries.keys():
            raise BadCheckpoint(f"the splits of {path} hold {min(twice)} twice")
        first.entries.update(other.entries)
    return first


def _read_one(path: Path) -> Contents:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise BadCheckpoint(f"{path} is not a GGUF file")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    cursor = _Cursor(path, data)
    _, version, tensors, keys = cursor.unpack("IIQQ")
    if version not in (2, 3):
        raise Unsupported(f"{path} is not in little-endian GGUF version 2 or 3; convert it again")
    metadata = {cursor.string(): cursor.value(*cursor.unpack("I")) for _ in cursor.times(keys)}
    table: list[tuple[Any, ...]] = []
    for _ in cursor.times(tensors):
        name, (axes,) = cursor.string(), cursor.unpack("I")
        if not 0 < axes <= 4:
            raise cursor.damaged(f"{name:.80} has {axes} axes")
        table.append((name, cursor.unpack(f"{axes}Q")[::-1], *cursor.unpack("IQ")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise cursor.damaged(f"its alignment is {alignment!r:.80}")
    start, entries = cursor.at + -cursor.at % alignment, {}
    for name, shape, code, offset in table:
        if code not in GGML_QUANT_SIZES:
            raise Unsupported(f"{path}: {name:.80} has the unknown type {code}; upgrade `gguf`")
        block, size = GGML_QUANT_SIZES[code]
        in_bytes = (*shape[:-1], shape[-1] // block * size)
        if shape[-1] % block or 0 in shape or name in entries:
            raise cursor.damaged(f"{name:.80} is repeated or misshapen")
        if start + offset + prod(in_bytes) > len(data):
            raise cursor.damaged(f"{name:.80} lies past its end")
        held = np.frombuffer(data, np.uint8, prod(in_bytes), start + offset).reshape(in_bytes)
        entries[name] = Entry(path, GGMLQuantizationType(code), shape, held)
    return Contents(metadata, entries)


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.at, self._path, self._data = 0, path, data
        self._end, self._items = min(len(data), MAX_HEADER), 0

    def damaged(self, sign: str) -> BadCheckpoint:
        return BadCheckpoint(f"{self._path} is cut short or damaged ({sign}); fetch it again")

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self._end:
            raise self.damaged(f"its header runs past byte {self._end:,}")
        return self._data[start : self.at]

    def times(self, count: int) -> range:
        self._items += count
        if self._items > MAX_ITEMS:
            raise self.damaged(f"its header lists more than {MAX_ITEMS:,} items")
        return range(count)

    def unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self.take(struct.calcsize(f"<{fields}")))

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind in _SCALARS:
            return self.unpack(_SCALARS[kind])[0]
        if kind == GGUFValueType.ARRAY:
            kind, count = self.unpack("IQ")
            if kind == GGUFValueType.STRING:
                return [self.string() for _ in self.times(count)]
            if kind in _SCALARS:
                return list(self.unpack(f"{len(self.times(count))}{_SCALARS[kind]}"))
        raise self.damaged(f"it has a value of type {kind}")
