"""Reads `.safetensors.aes` files: safetensors, sealed piece by piece with AES-GCM.

A file is a random id, the offset of its table, the tensors and the sealed table. Each tensor is
a safetensors file of its own, sealed in chunks. A chunk is bound to the id and to its offset, so
none can be moved within a file or between files.
"""

import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from safetensors import safe_open
from safetensors.torch import load, save
from torch import Tensor

from archzoo import ArchzooError, Reader, StoredTensor, hookimpl

SUFFIX, VARIABLE = ".safetensors.aes", "ARCHZOO_AESGCM_KEY"
_ID, _NONCE, _TAG, _CHUNK = 16, 12, 16, 16 << 20
_HEAD = _ID + 8


def encrypt(source: Path, dest: Path, key: bytes | str | None = None) -> None:
    """Write an encrypted copy of one safetensors file."""
    cipher, file_id, table = _cipher(key), os.urandom(_ID), {}
    with safe_open(source, "pt") as plain, dest.open("xb") as file:

        def seal(data: bytes) -> None:
            for start in range(0, len(data), _CHUNK):
                nonce, aad = os.urandom(_NONCE), _aad(file_id, file.tell())
                file.write(nonce + cipher.encrypt(nonce, data[start : start + _CHUNK], aad))

        file.seek(_HEAD)
        for name in plain.keys():  # noqa: SIM118
            header, start = plain.get_slice(name), file.tell()
            seal(save({name: plain.get_tensor(name)}))
            table[name] = header.get_shape(), header.get_dtype(), start, file.tell()
        start = file.tell()
        seal(json.dumps(table).encode())
        file.seek(0)
        file.write(file_id + start.to_bytes(8, "little"))


def _tensors(path: Path, options: Mapping[str, Any]) -> Iterator[StoredTensor]:
    cipher = _cipher(options.get("key"))
    with path.open("rb") as file:
        file_id, table_start = file.read(_ID), int.from_bytes(file.read(8), "little")
    if not _HEAD <= table_start < (size := path.stat().st_size):
        raise ArchzooError(f"{path} is cut short, or is not an encrypted checkpoint")

    def unseal(start: int, end: int) -> bytes:
        step, chunks = _NONCE + _CHUNK + _TAG, []
        with path.open("rb") as file:
            file.seek(start)
            for at in range(start, end, step):
                chunk = file.read(min(step, end - at))
                try:
                    chunks.append(cipher.decrypt(chunk[:_NONCE], chunk[_NONCE:], _aad(file_id, at)))
                except (InvalidTag, ValueError):
                    raise ArchzooError(
                        f"cannot decrypt {path}: the key is wrong, or the file was altered"
                    ) from None
        return b"".join(chunks)

    def fetch(name: str, start: int, end: int) -> Tensor:
        return load(unseal(start, end))[name]

    for name, (shape, dtype, start, end) in json.loads(unseal(table_start, size)).items():
        yield StoredTensor(name, tuple(shape), dtype, partial(fetch, name, start, end))


def _cipher(key: bytes | str | None) -> AESGCM:
    key = key or os.environ.get(VARIABLE)
    if not key:
        raise ArchzooError(f"a key is needed: pass reader_options={{'key': ...}} or set {VARIABLE}")
    try:
        return AESGCM(bytes.fromhex(key) if isinstance(key, str) else key)
    except (TypeError, ValueError):
        raise ArchzooError("the key must be 16, 24 or 32 bytes, or those in hex") from None


def _aad(file_id: bytes, offset: int) -> bytes:
    return file_id + offset.to_bytes(8, "little")


@hookimpl
def archzoo_readers() -> list[Reader]:
    return [Reader(suffixes=[SUFFIX], tensors=_tensors)]
