"""The tensors of one set of weights files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from archzoo.checkpoint import discovery, foreign
from archzoo.checkpoint.readers import reading
from archzoo.checkpoint.safetensors_files import saved_by_mlx
from archzoo.checkpoint.source import Source
from archzoo.checkpoint.text_files import parse_object, read_text
from archzoo.errors import BadCheckpoint, Unsupported, some, warn
from archzoo.loader.bindings import Alternatives
from archzoo.loader.match import TensorMismatch
from archzoo.loader.merge_tp import join
from archzoo.registry.reader import StoredTensor

Tensors = dict[str, StoredTensor]


@contextmanager
def open_tensors(source: Source, rules: Sequence[Alternatives] = ()) -> Iterator[Tensors]:
    """Every stored tensor by name. `rules` say how to merge those that are sharded by TP rank.

    If the caller finds that they do not fit, and another tool's format is why, the error says so.
    """
    kind, (files, index) = source.layout().kind, weight_files(source)
    paths = source.find_all(files)
    by_file = {file: _open(source, path) for file, path in zip(files, paths, strict=True)}
    others = set(discovery.candidates(source.names(), source.readers)) - set(files)
    if others and source.hub is None and source.weights_file is None:
        warn(
            f"{source.name} has more than one set of weights; reading {some(files, 2)} and leaving "
            f"{some(sorted(others), 3)} (name a file or an index to choose)"
        )
    try:
        yield _merge_ranks(by_file, rules) if kind == "ranks" else _merge(by_file, index)
    except TensorMismatch as error:
        if any("tok_embeddings.weight" in tensors for tensors in by_file.values()):
            raise Unsupported(f"{source.name} {foreign.NATIVE_LAYOUT} ({error})") from None
        if saved_by_mlx(paths[0]):
            raise Unsupported(f"{source.name} {foreign.MLX_LAYOUT} ({error})") from None
        raise


def weight_files(source: Source) -> tuple[list[str], dict[str, str]]:
    """The files that hold the tensors, and each tensor's file if an index names them."""
    kind, files = source.layout()
    index = _index(source.find_all(files)[0]) if kind == "index" else {}
    return list(dict.fromkeys(index.values())) or files, index


def _merge_ranks(by_file: dict[str, Tensors], rules: Sequence[Alternatives]) -> Tensors:
    ranks: dict[int | None, dict[str, Tensors]] = {None: {}}
    for file, tensors in by_file.items():
        ranks.setdefault(discovery.rank(file), {})[file] = tensors
    common = _merge(ranks.pop(None), {})
    return join([common | _merge(ranks[rank], {}) for rank in range(len(ranks))] or [common], rules)


def _index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    index = parse_object(read_text(path), path).get("weight_map")
    listed = list(index.values()) if isinstance(index, dict) else []
    if not isinstance(index, dict) or {type(file) for file in listed} != {str}:
        raise BadCheckpoint(f"{path} needs a weight_map from tensor names to file names")
    files = {file: discovery.inner_path(file, path) for file in set(listed)}
    return {name: files[file] for name, file in index.items()}


def _open(source: Source, path: Path) -> Tensors:
    reader, tensors = source.readers.of(path.name), {}
    with reading(path):
        for tensor in reader.tensors(path, source.options):
            if tensor.name in tensors:
                raise BadCheckpoint(f"{path} holds {tensor.name} twice")
            tensors[tensor.name] = tensor._replace(shape=tuple(tensor.shape))
    return tensors


def _merge(by_file: dict[str, Tensors], index: dict[str, str]) -> Tensors:
    """The index decides between copies; what it omits must still be accounted for."""
    for name, file in index.items():
        if name not in by_file[file]:
            raise BadCheckpoint(f"the index puts {name:.200} in {file}, which lacks it")
    files = dict(index)
    for file, tensors in by_file.items():
        for name in tensors:
            if files.setdefault(name, file) != file and name not in index:
                raise BadCheckpoint(
                    f"{name} is in both {files[name]} and {file}, and no index says which to use"
                )
    return {name: by_file[file][name] for name, file in files.items()}
