"""A loaded model's adapters, and finding an adapter's base."""

import os
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch

from archzoo.api.requests import RequestBuilder
from archzoo.checkpoint.discovery import candidates
from archzoo.checkpoint.source import Source
from archzoo.engine.guards import to_the_end
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, Unsupported, warn
from archzoo.lora.adapter import AdaptedModel, Adapter
from archzoo.lora.apply import build_adapter
from archzoo.lora.config import CONFIG, AdapterConfig
from archzoo.lora.merged import is_merged
from archzoo.lora.peft import AdapterFiles, AdapterTensors, live_adapter
from archzoo.lora.stack import NamedAdapter, factors_of
from archzoo.registry.weight_map import WeightMap
from archzoo.tokenizer.tokenizer import Tokenizer

MAX_ADAPTERS = 64
"""Every row is multiplied by the factors of all named adapters."""


class Adapters:
    """Either one adapter of any kind for all requests, or named ones that requests choose."""

    def __init__(self, builder: RequestBuilder, model: AdaptedModel, weight_map: WeightMap) -> None:
        self._builder, self._model, self._map = builder, model, weight_map
        self._base_text, self._ids = builder.text, count(1)

    def open(self, source: str | os.PathLike[str]) -> AdapterFiles:
        return AdapterFiles(self._base_text._source.beside(source))

    def set(self, files: AdapterFiles | None) -> None:
        """If the adapter does not fit, the one before it stays."""
        builder, engine, base = self._builder, self._builder.engine, self._model.base
        text = self._base_text if files is None else self._base_text.for_adapter(files.source)
        if builder.coordinator.size > 1:
            builder.coordinator.agree("set_adapter", adapter=files and files.sample())

        def swap() -> None:
            if engine.adapters.named:
                if files is None:
                    return
                raise BadRequest("set_adapter cannot be mixed with add_adapter; remove those first")
            with torch.inference_mode(False), torch.no_grad():
                adapter = build_adapter(base, self._map, files) if files else Adapter({}, {})
            # An error on one rank reaches the others here, before they wait in a collective.
            builder.coordinator.exchange("building the adapter")
            engine.finish_all()
            if engine.adapters.held:
                engine.stack_adapters({})
            engine.modify(partial(self._activate, files, adapter, text), drop_graphs=True)

        self._locked(swap)

    def add(self, name: str, source: Any) -> None:
        if not isinstance(name, str) or not name:
            raise BadRequest(f"an adapter's name is a text, not {name!r:.60}")
        builder, engine, text = self._builder, self._builder.engine, self._base_text
        tensors: AdapterTensors
        if isinstance(source, str | os.PathLike):
            tensors = files = self.open(source)
            text = text.for_adapter(files.source)
            if "modules.json" in files.source.names():
                raise Unsupported(f"{files.name} has its own pooling for embed; use set_adapter")
        else:
            tensors = live_adapter(source, name)
        if builder.coordinator.size > 1:
            builder.coordinator.agree("add_adapter", name=name, adapter=tensors.sample())

        def adding() -> None:
            if engine.adapters.displaced:
                raise BadRequest("add_adapter cannot be mixed with set_adapter; set None first")
            if len({name, *engine.adapters.named}) > MAX_ADAPTERS:
                raise BadRequest(f"a model holds at most {MAX_ADAPTERS} adapters; remove one")
            with torch.inference_mode(False):
                factors = factors_of(self._model.running, self._map, tensors)
            builder.coordinator.exchange("building the adapter")
            new = NamedAdapter(next(self._ids), factors, text)
            engine.stack_adapters({**engine.adapters.named, name: new})

        self._locked(adding)

    def remove(self, name: str) -> None:
        builder, engine = self._builder, self._builder.engine

        def removing() -> None:
            builder.adapter_named(name)
            builder.coordinator.agree("remove_adapter", name=name)
            engine.stack_adapters({k: v for k, v in engine.adapters.named.items() if k != name})

        self._locked(removing)

    def _locked(self, change: Callable[[], None]) -> None:
        try:
            self._builder.engine.locked(change)
        except torch.OutOfMemoryError:
            raise Unsupported("there is no memory for the adapter; lower cache_tokens") from None

    def _activate(self, files: AdapterFiles | None, adapter: Adapter, text: Tokenizer) -> None:
        builder, base = self._builder, self._model.base
        vocab = adapter.attributes.get((base.head, "outputs"), base.head.outputs)
        if files is not None and files.maybe_merged and self._is_merged(files, adapter):
            warn(f"the model in {files.source.name} has its adapter merged, so it is used as it is")
            return
        with builder.coordinator.lockstep():
            adapter.refresh()
        builder.coordinator.exchange("set_adapter")

        def activate() -> None:
            self._model.activate(adapter)
            builder.text, builder.vocab = text, vocab
            builder.engine.adapters.displaced = files is not None

        to_the_end(activate)

    def _is_merged(self, files: AdapterFiles, adapter: Adapter) -> bool:
        """If the weights do not tell, the folder is the base unless the adapter names another."""
        merged = is_merged(adapter, files.config.use_dora, self._builder.coordinator)
        if merged is None and (base := other_base(files.source)):
            name = files.source.name
            raise BadCheckpoint(
                f"{name} holds a model and an adapter for {base}, and the weights do not show "
                f"whether the adapter is merged into that model; pass adapter={name!r} too to "
                "apply it, or name the model's weights file to load that alone"
            )
        return bool(merged)


def model_and_adapter(
    source: Source, adapter: str | os.PathLike[str] | None
) -> tuple[Source, AdapterFiles | None]:
    """What `load` reads. An adapter that is given takes the place of the source's own."""
    given = None if adapter is None else AdapterFiles(source.beside(adapter))
    if not holds_adapter(source):
        return source, given
    if holds_model(source):
        return source, given or AdapterFiles(source, maybe_merged=True)
    own = given or AdapterFiles(source)  # its faults show before the base is fetched
    return _base_of(source), own


def holds_adapter(source: Source) -> bool:
    """An adapter's config without its weights is a leftover, if a model lies beside it."""
    named = source.named_file
    if (named is not None and not named.startswith("adapter_")) or CONFIG not in source.names():
        return False
    return bool(source.matching(["adapter_model.*"])) or not holds_model(source)


def holds_model(source: Source) -> bool:
    names = source.names()
    whole = source.named_file is None and "config.json" in names
    return whole and bool(candidates(names, source.readers))


def other_base(adapter: Source) -> str | None:
    """The base that an adapter names, unless that is the adapter's own folder."""
    base = (adapter.json(CONFIG) or {}).get("base_model_name_or_path")
    if not isinstance(base, str) or base in ("", adapter.name):
        return None
    own = os.path.realpath(locate_base(adapter, base)) == os.path.realpath(adapter.folder)
    return None if own else base


def locate_base(adapter: Source, base: str) -> str:
    """A relative path may start at the adapter's folder."""
    if not os.path.exists(base) and adapter.hub is None and os.path.exists(adapter.folder / base):
        return os.path.normpath(adapter.folder / base)
    return base


def _base_of(adapter: Source) -> Source:
    config = AdapterConfig.read(adapter)
    base, remedy = config.base_model_name_or_path, f"load the base with adapter={adapter.name!r}"
    if not base:
        raise BadCheckpoint(f"the adapter does not name its base; {remedy}")
    try:
        return adapter.beside(locate_base(adapter, base), config.revision)
    except ArchzooError as error:
        raise type(error)(f"the adapter's base was not found ({error}); {remedy}") from None
