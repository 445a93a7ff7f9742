"""Which of a folder's files hold the weights. This goes by their names alone."""

import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from archzoo.checkpoint.foreign import is_foreign, is_verl_shard, refuse_foreign
from archzoo.checkpoint.readers import Readers
from archzoo.errors import BadCheckpoint, BadRequest, some

INDEX = ".index.json"
_USUAL = ("model", "pytorch_model")
_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})(\..+)")
_RANK = re.compile(r"-TP-(\d{1,4}|common)\.|-(0\d\d)\.bin$|^consolidated\.(\d\d)\.")
_NOT_WEIGHTS = re.compile(
    r"\.|training_args|optimizer|scheduler|scaler|rng_state|random_states|sampler|adapter_"
    r"|value_head|.*mmproj"
)


class WeightFiles(NamedTuple):
    kind: Literal["files", "index", "ranks"]
    files: list[str]


def choose(names: Collection[str], named: str | None, readers: Readers, where: str) -> WeightFiles:
    """The file that was named, or else the first in transformers' order, or the only set."""
    if named is not None:
        if is_verl_shard(named):
            refuse_foreign([named], where.removesuffix(named).rstrip("/") or ".")
        if named.endswith(INDEX):
            return WeightFiles("index", [named])
        if not _SHARD.fullmatch(named) and "-TP-" not in named:  # epoch-001.bin is no rank
            return WeightFiles("files", [named])
        return _complete(next(s for s in _sets({*names, named}) if named in s.files), where)
    for suffix in readers.suffixes:
        for stem in _USUAL:
            if stem + suffix in names:
                return WeightFiles("files", [stem + suffix])
            if stem + suffix + INDEX in names:
                return WeightFiles("index", [stem + suffix + INDEX])
    sets = list(_sets(candidates(names, readers)))
    sets = [found for found in sets if _stem(found.files[0]) in _USUAL] or sets
    if len(sets) == 1:
        return _complete(sets[0], where)
    if sets:
        raise BadRequest(
            f"{where} has {len(sets)} sets of weights ({some(s.files[0] for s in sets)}); "
            f"name one, as in {where.rstrip('/')}/{sets[0].files[0]}"
        )
    refuse_foreign(names, where)
    raise BadCheckpoint(
        f"{where} has no model.safetensors or other weights; it has {some(sorted(names), 12)}, "
        f"and {readers.installed()}"
    )


def candidates(names: Collection[str], readers: Readers) -> list[str]:
    """The files that could be a model's weights."""
    return sorted(
        name
        for name in names
        if readers.suffix(name) and not _NOT_WEIGHTS.match(name) and not is_foreign(name)
    )


def inner_path(file: str, where: object) -> str:
    """A file name that `where` gives, normalised. It may not lead out of the checkpoint."""
    path = PurePosixPath(file.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in file:
        raise BadCheckpoint(f"{where} names {file!r:.200}, which is outside the checkpoint")
    return str(path)


def rank(name: str) -> int | None:
    """The TP rank whose shard this file is; None for the file that all ranks share."""
    found = _RANK.search(name)
    assert found is not None and found.lastindex is not None
    return None if found[found.lastindex] == "common" else int(found[found.lastindex])


def _stem(name: str) -> str:
    shard = _SHARD.fullmatch(name)
    return shard[1] if shard else name


def _sets(names: Collection[str]) -> Iterator[WeightFiles]:
    sets: dict[object, WeightFiles] = {}
    for name in sorted(names):
        if _RANK.search(name):
            sets.setdefault(
                ("ranks", name.rpartition(".")[2]), WeightFiles("ranks", [])
            ).files.append(name)
        else:
            shard = _SHARD.fullmatch(name)
            key = shard.group(1, 3, 4) if shard else name
            sets.setdefault(key, WeightFiles("files", [])).files.append(name)
    yield from sets.values()


def _complete(found: WeightFiles, where: str) -> WeightFiles:
    if found.kind == "ranks":
        ranks = {rank(name) for name in found.files} - {None}
        if len(found.files) == 1:
            return WeightFiles("files", found.files)
        if absent := set(range(len(ranks))) - ranks:
            raise BadCheckpoint(f"{where} lacks the files of rank {min(absent)}")
    elif shard := _SHARD.fullmatch(found.files[0]):
        stem, number, count, suffix = shard.groups()
        first = min(int(number), 1)  # a few tools count from 0
        for n in range(first, first + int(count)):
            if (name := f"{stem}-{n:0{len(number)}}-of-{count}{suffix}") not in found.files:
                raise BadCheckpoint(f"{name} is missing from {where}; fetch it again")
    return found
