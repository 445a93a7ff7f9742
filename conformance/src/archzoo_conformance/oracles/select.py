"""From an architecture and a checkpoint to its reference."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

from archzoo import Architecture
from archzoo_conformance import known_faults
from archzoo_conformance.errors import Mismatch, Missing, Skip, one_line
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.draft import DraftOracle
from archzoo_conformance.oracles.plain import PlainOracle
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.references import KnownFault, Plain, PlainDraft, Twin, Unsupported


class _Tensors(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise Missing(f"the reference reads the tensor {name}, which the checkpoint lacks")
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Reference:
    """An architecture's reference for one checkpoint, before any model is built."""

    def __init__(
        self,
        architecture: Architecture | None,
        config: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        wrap: Callable[[dict[str, Any]], Mapping[str, Any]] = dict,
    ) -> None:
        """A plugin's own reference gets its copy of the config through `wrap`."""
        path = None if architecture is None else architecture.reference
        self.parsed: Any = None
        """The config as transformers holds it; a reference in plain torch has none."""
        self.function: Callable[..., object] | None
        self.function, faults = _import(path) if path else (None, [])
        self.faults = faults
        """The known faults that the plugin lists."""
        self._raw, self._names = config, () if architecture is None else architecture.names
        self.given = given = _call(self.function, config, tensors, wrap)
        if isinstance(given, Plain | PlainDraft):
            assert path is not None
            package, version = _package(path.partition(":")[0])
            self.config, self._notes = known_faults.mend(config, faults, package, version)
            self._label = f"plain torch {path}" + (f" ({package} {version})" if version else "")
            if self._notes:
                self.given = _call(self.function, self.config, tensors, wrap)
            return
        faults = [*known_faults.TRANSFORMERS, *faults]
        self.config, self._notes = known_faults.mend(
            config if given is None else given.config, faults, "transformers", library.VERSION
        )
        self.parsed = library.parse(self.config)

    @property
    def stands_in(self) -> bool:
        """Whether it is the plugin's own, although transformers has the family under its name."""
        model_type = self._raw.get("model_type")
        if self.given is None or not library.has_class(model_type):
            return False
        return library.class_of(str(model_type)).__name__ in self._names

    def open(
        self, tensors: Mapping[str, Tensor], by_block: bool = False, *, stray_head: bool = False
    ) -> Oracle:
        """`tensors` are for transformers' own class; any other reference has its own already.

        With `stray_head`, a head may be stored only since the plugin asks for one. If the config
        ties it, that would untie a twin's too, and hide that the plugin does not.
        """
        twin = self.given
        if isinstance(twin, Plain):
            return PlainOracle(twin, self._label, self._notes)
        if isinstance(twin, PlainDraft):
            return DraftOracle(twin, self._label, self._notes)
        tensors, key = tensors if twin is None else twin.tensors, "tie_word_embeddings"
        if stray_head and twin is not None and self._raw.get(key) and self.config.get(key):
            heads = library.causal_class(self.parsed)._tied_weights_keys or ()
            tensors = {name: tensor for name, tensor in tensors.items() if name not in heads}
        model = (library.load_as_stored if by_block else library.load)(self.parsed, tensors)
        name = library.label(model)
        if twin is None:
            return TransformersOracle(model, name, self._notes, None, by_block)
        return TransformersOracle(model, f"twin on {name}", self._notes, twin.prepare, by_block)


def own_code(folder: str, rounded_to: torch.dtype | None) -> Oracle:
    model = library.load_own_code(folder)
    if rounded_to is not None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(rounded_to)
    name = f"the checkpoint's own {type(model).__name__} (on transformers {library.VERSION})"
    return TransformersOracle(model, name, [])


def _call(
    function: Callable[..., object] | None,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    wrap: Callable[[dict[str, Any]], Mapping[str, Any]],
) -> Twin | Plain | PlainDraft | None:
    try:
        given = function and function(wrap(json.loads(json.dumps(config))), _Tensors(tensors))
    except Unsupported as error:
        raise Skip(f"the reference cannot express the config: {error}") from error
    if not isinstance(given, Twin | Plain | PlainDraft | None):
        raise Mismatch(f"a reference must return a Twin, a Plain or None, not {given!r:.80}")
    return given


def _import(path: str) -> tuple[Callable[..., object], list[KnownFault]]:
    module_name, _, name = path.partition(":")
    try:
        module = import_module(module_name)
        return getattr(module, name), list(getattr(module, "KNOWN_FAULTS", ()))
    except Exception as error:
        raise Mismatch(
            f"cannot import the reference {path!r} as module:function: {one_line(error)}"
        ) from error


@cache
def _package(module: str) -> tuple[str, str | None]:
    """The distribution that goes by a module's top-level name, and its version."""
    name = module.partition(".")[0].replace("_", "-")
    try:
        return name, metadata.version(name)
    except metadata.PackageNotFoundError:
        return name, None
