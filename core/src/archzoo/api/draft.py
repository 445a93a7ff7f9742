"""A draft for speculative decoding: checked against its target before either's weights are read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from archzoo.api.lora import holds_adapter
from archzoo.checkpoint.source import Source
from archzoo.distributed.coordinator import Coordinator
from archzoo.engine.kv_cache.layout import refuse_state
from archzoo.engine.options import EngineOptions
from archzoo.engine.speculative.models import LoadedDraft
from archzoo.errors import ArchzooError, BadRequest
from archzoo.kernels.backend import Backend
from archzoo.layers.causal_lm import CausalLM
from archzoo.layers.draft_lm import DraftLM
from archzoo.loader.bindings import bind
from archzoo.loader.blueprint import Blueprint
from archzoo.loader.match import match
from archzoo.loader.mtp import MtpBlueprint
from archzoo.loader.names import settle_names
from archzoo.quant.stored import LazyTensor
from archzoo.registry import plugins
from archzoo.registry.architecture import Draft
from archzoo.registry.reader import StoredTensor
from archzoo.tokenizer.tokenizer import Tokenizer


class MtpLoader:
    """The MTP layer of the target's own checkpoint, with no memory yet."""

    def __init__(self, files: Source, target: Blueprint, options: EngineOptions) -> None:
        self._files, self._target, self._random = files, target.module, options.random_weights
        with _named("draft='mtp'"):
            self._blueprint = own = MtpBlueprint.beside(target)
            if not self._random:
                weight_map = own.architecture._weight_map(own.config)
                rules = bind(own.module, weight_map)
                with own.tensors(files, rules) as tensors:
                    match(rules, tensors, weight_map.ignore, tied=False)

    def load(self, backend: Backend, coordinator: Coordinator) -> LoadedDraft:
        device, dtype = self._target._device, self._target._dtype
        with _named("draft='mtp'"):
            self._blueprint.fill(
                self._files, device, dtype, backend, self._random, ranks=coordinator
            )
        return LoadedDraft(self._blueprint.module)


class DraftLoader:
    """A draft that fits its target, and has no memory yet."""

    def __init__(
        self, files: Source, target: CausalLM, text: Tokenizer, options: EngineOptions
    ) -> None:
        self._files, self._target = files, target
        self._random = options.random_weights
        self._token_ids: Tensor | None = None
        with _named(f"the draft {self._files.name}"):
            if holds_adapter(files):
                raise BadRequest("it is an adapter; merge it into its base first")
            blueprint = Blueprint.read(files, plugins.draft(files.config()))
            # Whatever its class is called, a draft must have its head.
            self._blueprint = replace(blueprint, raw=blueprint.raw | {"architectures": None})
            module = blueprint.module
            _check_length(blueprint.max_positions, options.max_length)
            if isinstance(module, DraftLM):
                _check_target(module, target)
            else:
                refuse_state(module, "drafting")
                own = Tokenizer(files, blueprint.raw, text._trust_remote_code)
                _check_tokenizer(own, text, module.embed._vocab, target.embed._vocab)
            if not self._random:
                self._read_headers()
            elif isinstance(module, DraftLM):
                self._assume_headers(module)

    @property
    def raw(self) -> Mapping[str, object]:
        return self._blueprint.raw

    def load(self, backend: Backend, coordinator: Coordinator) -> LoadedDraft:
        """Once the target has its weights: the draft, whole, on its device and in its dtype."""
        target, module, ids = self._target, self._blueprint.module, self._token_ids
        with _named(f"the draft {self._files.name}"):
            self._blueprint.fill(
                self._files, target._device, target._dtype, backend, self._random, ranks=coordinator
            )
        if isinstance(module, DraftLM) and not module._borrows_embedding:
            own, theirs = module.embed.weight, target.embed.weight
            if isinstance(own, Tensor) and isinstance(theirs, Tensor) and torch.equal(own, theirs):
                module._borrow_embedding()
        return LoadedDraft(module, None if ids is None else ids.to(target._device))

    def _read_headers(self) -> None:
        blueprint, module = self._blueprint, self._blueprint.module
        weight_map = blueprint.architecture._weight_map(blueprint.config)
        rules = bind(module, weight_map)
        with blueprint.tensors(self._files, rules) as tensors:
            if isinstance(module, DraftLM):
                bindings = [binding for ways in rules for way in ways for binding in way]
                held = settle_names({binding.name for binding in bindings}, tensors)
                if not any(b.name in held for b in bindings if b.slots[0].module is module.embed):
                    _borrow(module, self._target)
                    rules = bind(module, weight_map)
                self._read_token_ids(held)
            match(rules, tensors, weight_map.ignore, module.head.tied)

    def _read_token_ids(self, held: Mapping[str, LazyTensor]) -> None:
        family, outputs = self._blueprint.architecture, self._blueprint.module.head.outputs
        if not isinstance(family, Draft) or family.token_ids is None:
            return
        stored = {name: t for name, t in held.items() if isinstance(t, StoredTensor)}
        if (ids := family.token_ids(self._blueprint.config, stored)) is None:
            return
        vocab = self._target.head.outputs
        if ids.shape != (outputs,):
            raise BadRequest(f"it maps {ids.numel()} token ids, but its head has {outputs}")
        if ids.min() < 0 or ids.max() >= vocab or len(ids.unique()) < outputs:
            raise BadRequest(
                f"its token ids must be distinct and below the target's {vocab}, but it has "
                f"{len(ids.unique())} for {outputs} outputs, from {ids.min()} to {ids.max()}"
            )
        if not torch.equal(ids := ids.long(), torch.arange(vocab)):
            self._token_ids = ids

    def _assume_headers(self, module: DraftLM) -> None:
        """Random weights cost what the usual checkpoint does."""
        if module.embed._hidden == self._target.embed._hidden:
            module._borrow_embedding()
        if module.head.outputs < self._target.head.outputs:
            self._token_ids = torch.arange(module.head.outputs)


@contextmanager
def _named(draft: str) -> Iterator[None]:
    try:
        yield
    except ArchzooError as error:
        raise type(error)(f"{draft}: {error}") from error


def _check_length(limit: int | None, max_length: int) -> None:
    if limit is not None and limit < max_length:
        raise BadRequest(
            f"it has {limit} positions, fewer than the target's {max_length}; "
            f"pass max_length={limit}"
        )


def _check_target(module: DraftLM, target: CausalLM) -> None:
    sizes = module.target_hidden, module.embed._vocab, target._width, target.embed._vocab
    if sizes[:2] != sizes[2:]:
        raise BadRequest(
            "it was trained for a model of width {} with {} tokens, "
            "but the target has width {} and {} tokens".format(*sizes)
        )
    blocks = len(target.blocks)
    layers = list(module.target_layers(blocks))
    if not layers or not all(0 <= layer <= blocks for layer in layers):
        raise BadRequest(f"it reads layers {layers}, but the target has only 0 to {blocks}")


def _borrow(module: DraftLM, target: CausalLM) -> None:
    if module.embed._hidden != target.embed._hidden:
        raise BadRequest(
            f"it holds no embedding, and needs one of width {module.embed._hidden}, "
            f"not the target's {target.embed._hidden}"
        )
    module._borrow_embedding()


def _check_tokenizer(own: Tokenizer, theirs: Tokenizer, own_size: int, their_size: int) -> None:
    """Added tokens may differ, as between a base and a chat model, and so may spare ids."""
    if own.tokenizer is None or theirs.tokenizer is None:
        if own_size != their_size:
            raise BadRequest(
                f"its vocabulary has {own_size} tokens and the target's {their_size}, and they do "
                "not both have a tokenizer to show that the ids mean the same"
            )
        return
    tokenizers = own.tokenizer, theirs.tokenizer
    added = {i for tokenizer in tokenizers for i in tokenizer.added_tokens_decoder}
    ours, other = ({i: token for token, i in t.get_vocab().items()} for t in tokenizers)
    differing = [i for i in (ours.keys() | other.keys()) - added if ours.get(i) != other.get(i)]
    if differing:
        first = min(differing)
        raise BadRequest(
            f"its tokenizer is not the target's: {len(differing)} ids differ, such as {first}, "
            f"which is {ours.get(first)!r} to the draft and {other.get(first)!r} to the target"
        )
