"""A digest of a checkpoint's contents, so that a resume can tell whether it was replaced.

Results files store it, so the same files must give the same digest in every release. Names, paths
and times do not count.
"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from archzoo.api.lora import model_and_adapter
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
_CHUNK = 8 << 20


def fingerprint(loading: Loading) -> str:
    """Of the weights, the config and the tokenizer, and the adapter's."""
    parts = []
    for source, weights in _weight_files(loading):
        parts += [*_digests(_settings(source)), *sorted(_digests(weights))]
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


def _digests(paths: list[Path]) -> list[bytes]:
    """Each file's. Its chunks are hashed in parallel, since one core is slower than a disk."""
    with ThreadPoolExecutor() as pool:
        files = [pool.map(partial(_chunk_digest, path), _chunk_starts(path)) for path in paths]
        try:
            return [hashlib.sha256(b"".join(chunks)).digest() for chunks in files]
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C


def _chunk_starts(path: Path) -> range:
    return range(0, path.stat().st_size, _CHUNK)


def _chunk_digest(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(_CHUNK)).digest()
