"""Swapping a loaded model's adapter, and finding an adapter's base."""

import os
from functools import partial

import torch

from archzoo.api.embed_and_head import to_the_end
from archzoo.api.requests import RequestBuilder
from archzoo.checkpoint.discovery import candidates
from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, Unsupported, warn
from archzoo.lora.adapter import AdaptedModel, Adapter
from archzoo.lora.apply import build_adapter
from archzoo.lora.config import CONFIG, AdapterConfig
from archzoo.lora.merged import is_merged
from archzoo.lora.peft import AdapterFiles
from archzoo.registry.weight_map import WeightMap
from archzoo.tokenizer.tokenizer import Tokenizer


class Adapters:
    def __init__(self, builder: RequestBuilder, model: AdaptedModel, weight_map: WeightMap) -> None:
        self._builder, self._model, self._map = builder, model, weight_map
        self._base_text = builder.text

    def open(self, source: str | os.PathLike[str]) -> AdapterFiles:
        return AdapterFiles(self._base_text._source.beside(source))

    def set(self, files: AdapterFiles | None) -> None:
        """If the adapter does not fit, the one before it stays."""
        builder = self._builder
        text = self._base_text if files is None else self._base_text.for_adapter(files.source)
        if builder.coordinator.size > 1:
            builder.coordinator.agree("set_adapter", adapter=files and files.sample())
        try:
            builder.engine.modify(partial(self._activate, files, text), drop_graphs=True)
        except torch.OutOfMemoryError:
            raise Unsupported("there is no memory for the adapter; lower cache_tokens") from None

    def _activate(self, files: AdapterFiles | None, text: Tokenizer) -> None:
        builder, base = self._builder, self._model.base
        adapter = Adapter({}, {}) if files is None else build_adapter(base, self._map, files)
        vocab = adapter.attributes.get((base.head, "outputs"), base.head.outputs)
        if vocab < builder.vocab and builder.engine.busy:
            raise BadRequest("the vocabulary cannot shrink while requests are under way")
        # An error on one rank reaches the others here, before they wait in a collective.
        builder.coordinator.exchange("building the adapter")
        if files is not None and files.maybe_merged and self._is_merged(files, adapter):
            warn(f"the model in {files.source.name} has its adapter merged, so it is used as it is")
            return
        with builder.coordinator.lockstep():
            adapter.refresh()
        builder.coordinator.exchange("set_adapter")

        def activate() -> None:
            self._model.activate(adapter)
            builder.text, builder.vocab = text, vocab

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
