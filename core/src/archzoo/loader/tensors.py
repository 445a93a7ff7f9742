"""The tensors of one set of weights files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from archzoo.checkpoint import discovery
from archzoo.checkpoint.readers import reading
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.text_files import parse_object, read_text
from archzoo.errors import ArchzooError, some, warn
from archzoo.loader.bindings import Alternatives
from archzoo.loader.merge_tp import join
from archzoo.registry.reader import StoredTensor

__all__ = ["StoredTensor", "open_tensors"]

Tensors = dict[str, StoredTensor]


@contextmanager
def open_tensors(source: Source, rules: Sequence[Alternatives] = ()) -> Iterator[Tensors]:
    """Every stored tensor by name. `rules` say how to join those that are split by rank."""
    kind, files = source.layout()
    places: dict[str, str] = {}
    if kind == "index":
        places = _index(source.find_all(files)[0])
        files = list(dict.fromkeys(places.values()))
    held = dict(zip(files, (_open(source, path) for path in source.find_all(files)), strict=True))
    others = set(discovery.candidates(source.names(), source.readers)) - set(files)
    if others and source.hub is None and source.weights_file is None:
        warn(
            f"{source.name} has more than one set of weights; reading {some(files, 2)} and leaving "
            f"{some(sorted(others), 3)} (name a file or an index to choose)"
        )
    if kind != "ranks":
        yield _merge(held, places)
        return
    ranks: dict[int | None, dict[str, Tensors]] = {None: {}}
    for file, tensors in held.items():
        ranks.setdefault(discovery.rank(file), {})[file] = tensors
    common = _merge(ranks.pop(None), {})
    yield join([common | _merge(ranks[rank], {}) for rank in range(len(ranks))] or [common], rules)


def _index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    places = parse_object(read_text(path), path).get("weight_map")
    listed = list(places.values()) if isinstance(places, dict) else []
    if not isinstance(places, dict) or {type(file) for file in listed} != {str}:
        raise ArchzooError(f"{path} needs a weight_map from tensor names to file names")
    files = {file: PurePosixPath(file.replace("\\", "/")) for file in set(listed)}
    for file, place in files.items():
        if place.is_absolute() or ".." in place.parts or ":" in file:
            raise ArchzooError(f"{path} names {file!r:.200}, which is outside the checkpoint")
    names = {file: str(place) for file, place in files.items()}
    return {name: names[file] for name, file in places.items()}


def _open(source: Source, path: Path) -> Tensors:
    reader, tensors = source.readers.of(path.name), {}
    with reading(path):
        for tensor in reader.tensors(path, source.options):
            if tensor.name in tensors:
                raise ArchzooError(f"{path} holds {tensor.name} twice")
            tensors[tensor.name] = tensor._replace(shape=tuple(tensor.shape))
    return tensors


def _merge(held: dict[str, Tensors], places: dict[str, str]) -> Tensors:
    """The index decides between copies; what it omits must still be accounted for."""
    for name, file in places.items():
        if name not in held[file]:
            raise ArchzooError(f"the index puts {name:.200} in {file}, which lacks it")
    homes = dict(places)
    for file, tensors in held.items():
        for name in tensors:
            if homes.setdefault(name, file) != file and name not in places:
                raise ArchzooError(
                    f"{name} is in both {homes[name]} and {file}, and no index says which to use"
                )
    return {name: held[file][name] for name, file in homes.items()}
