"""A digest of a checkpoint's contents, so that a resume can tell whether it was replaced.

Results files store it, so the same files must give the same digest in every release. Names, paths
and times do not count.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from archzoo.api.lora import model_and_adapter
from archzoo.checkpoint.safetensors_files import MAX_HEADER
from archzoo.checkpoint.source import Source
from archzoo.cli.loading import Loading
from archzoo.loader.tensors import weight_files

_SETTINGS = (
    *("config.json", "generation_config.json", "adapter_config.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)
_VOCABULARIES = (
    ["tokenizer.json"],
    ["tekken.json"],
    ["*.model", "*.tiktoken", "vocab.*", "merges.txt"],
)
_WHOLE = 256 << 20
"""Weights up to this size are read whole."""
_BLOCK, _STRIDE = 4096, 1 << 20
"""Of larger ones, a block is read in each stride, and at the end of each tensor."""


def fingerprint(loading: Loading) -> str:
    """Of the weights, the config and the tokenizer, and the adapter's."""
    parts = []
    for source, weights in _weight_files(loading):
        parts += [*map(_whole, _settings(source)), *_weights(weights)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def weights_changed_at(loading: Loading) -> float:
    """When a weights file was last written, copied or moved."""
    return max(path.stat().st_ctime for _, paths in _weight_files(loading) for path in paths)


def _weight_files(loading: Loading) -> Iterator[tuple[Source, list[Path]]]:
    model, adapter = model_and_adapter(loading.files(), loading.adapter)
    yield model, model.find_all(weight_files(model)[0])
    if adapter is not None:
        source = adapter.source
        named = source.named_file not in (None, "adapter_config.json")
        names = [str(source.named_file)] if named else source.matching(["adapter_model.*"])
        yield source, source.find_all(names)


def _settings(source: Source) -> list[Path]:
    """What a weights file holds itself is read with it."""
    vocabulary = next(filter(None, map(source.matching, _VOCABULARIES)), [])
    names = *source.matching(_SETTINGS), *vocabulary
    return source.find_all([name for name in names if name not in source._embedded])


def _weights(paths: list[Path]) -> list[bytes]:
    small = sum(path.stat().st_size for path in paths) <= _WHOLE
    return sorted(map(_whole if small else _sampled, paths))


def _whole(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _sampled(path: Path) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        ends = {size, *(_tensor_ends(file) if path.suffix == ".safetensors" else ())}
        for start in sorted({*range(0, size, _STRIDE), *(max(end - _BLOCK, 0) for end in ends)}):
            file.seek(start)
            digest.update(file.read(_BLOCK))
    return digest.digest()


def _tensor_ends(file: BinaryIO) -> Iterator[int]:
    """Training a few small tensors, or the rows of added tokens, changes only these places."""
    length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER)
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # the loader says why
        for name, entry in json.loads(file.read(length)).items():
            if name != "__metadata__":
                yield 8 + length + entry["data_offsets"][1]
