"""Swapping a loaded model's adapter, and finding an adapter's base."""

import os

import torch

from archzoo.api.requests import RequestBuilder
from archzoo.checkpoint.discovery import candidates
from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, warn
from archzoo.lora.apply import Changes, adapt
from archzoo.lora.peft import CONFIG, AdapterFiles, settings_of
from archzoo.registry.weight_map import WeightMap
from archzoo.tokenizer.tokenizer import Tokenizer

_TOKENIZERS = "tokenizer.json", "tokenizer.model"


class Adapters:
    def __init__(self, builder: RequestBuilder, weight_map: WeightMap) -> None:
        self._builder, self._map = builder, weight_map
        self._base_text = builder.text
        self._changes = Changes()

    def open(self, source: str | os.PathLike[str]) -> AdapterFiles:
        return AdapterFiles(self._base_text._source.beside(source))

    def set(self, files: AdapterFiles | None) -> None:
        """If the adapter does not fit, the one before it stays."""
        builder, changes = self._builder, Changes()
        text = self._base_text if files is None else self._text_of(files.source)
        if builder.coordinator.size > 1:
            builder.coordinator.agree("set_adapter", adapter=files and files.sample())

        def swap() -> None:
            self._changes.flip()
            try:
                if files is not None:
                    adapt(builder.module, self._map, files, changes)
                vocab = builder.module.embed._vocab
                if vocab < builder.vocab and builder.engine.busy:
                    raise ArchzooError("the vocabulary cannot shrink while requests are under way")
                builder.coordinator.exchange("set_adapter")  # if it failed on any rank, all go back
            except BaseException as error:
                changes.flip()
                self._changes.flip()
                if isinstance(error, torch.OutOfMemoryError):
                    raise ArchzooError("no room for the adapter; lower cache_tokens") from None
                raise
            self._changes, builder.text, builder.vocab = changes, text, vocab

        builder.engine.modify(swap, drop_graphs=True)

    def _text_of(self, source: Source) -> Tokenizer:
        """An adapter's own tokenizer knows its added tokens and its chat template."""
        base = self._base_text
        if not source.matching(_TOKENIZERS):
            return base
        text = Tokenizer(source, base._config, base._trust_remote_code)
        text._generation = text._generation or base._generation
        text._stated_ends |= base._stated_ends
        return text


def holds_adapter(source: Source) -> bool:
    """An adapter's config without its weights is a leftover, if a model lies beside it."""
    named = source.weights_file
    if (named is not None and not named.startswith("adapter_")) or CONFIG not in source.names():
        return False
    return bool(source.matching(["adapter_model.*"])) or not _holds_model(source)


def base_of(adapter: Source) -> Source:
    """The model in the adapter's own folder if there is one, else the one that it names."""
    if _holds_model(adapter):
        warn(
            f"{adapter.name} holds a model and an adapter, so the adapter is applied; "
            "if the model has it merged already, call set_adapter(None)"
        )
        return adapter
    settings = settings_of(adapter)
    base, remedy = settings.base_model_name_or_path, f"load the base with adapter={adapter.name!r}"
    if not base:
        raise ArchzooError(f"the adapter does not name its base; {remedy}")
    if not os.path.exists(base) and adapter.hub is None and os.path.exists(adapter.folder / base):
        base = str(adapter.folder / base)
    try:
        return adapter.beside(base, settings.revision)
    except ArchzooError as error:
        raise ArchzooError(f"the adapter's base was not found ({error}); {remedy}") from None


def _holds_model(source: Source) -> bool:
    names = source.names()
    whole = source.weights_file is None and "config.json" in names
    return whole and bool(candidates(names, source.readers))
