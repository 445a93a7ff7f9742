"""References for an MTP layer, and the real model that it is checked with."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_layers import MtpModel

from archzoo import Architecture
from archzoo_conformance.errors import Mismatch, Missing, Skip, one_line
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.draft import DraftOracle
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.oracles.transformers_model import TransformersOracle
from archzoo_conformance.references import PlainDraft, Twin
from archzoo_conformance.scenarios import Tokens


def mtp_oracle(
    family: Architecture, config: Mapping[str, Any], tensors: Mapping[str, Tensor], model: Oracle
) -> Oracle:
    """`model` is the family's own reference, for the same tensors."""
    assert family.mtp is not None
    reference = Reference(replace(family, reference=family.mtp.reference), config, tensors)
    given, version = reference.given, f"(transformers {library.VERSION})"
    if given is None:
        given, name = _Native(reference.parsed, tensors), f"MtpModel {version}"
    elif isinstance(given, Twin):
        given, name = _OnTwin(reference.parsed, given.tensors), f"twin on its blocks {version}"
    elif isinstance(given, PlainDraft):
        name = f"plain torch {family.mtp.reference}"
    else:
        raise Mismatch("an MTP layer's reference must be a Twin or a PlainDraft")
    running = given.running if isinstance(given, _Library) else nullcontext
    return DraftOracle(given, name, [], partial(_hidden_states, model), running)


def _hidden_states(model: Oracle, ids: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """What enters each block and leaves the last, and then what the final norm gives."""
    *stages, head = model.trace(Tokens(tuple(ids)), dtype)
    normed = [call.output for call in head.calls if call.part == "norm"][-1:] or [stages[-1].output]
    return [state.to(dtype) for state in (*(stage.output for stage in stages), *normed)]


class _Library(PlainDraft):
    """With one stream, `step` includes the layer's last norm. With several, it gives them all."""

    def __init__(self, model: Any, wide: bool) -> None:
        self._model, self._wide = model, wide
        self._oracle = TransformersOracle(model, "", [])

    def read(self, hidden_states: Sequence[Tensor]) -> Tensor:
        return hidden_states[-2 if self._wide else -1]

    def step(self, ids: Tensor, states: Tensor) -> Tensor:
        return self._step(ids[None], states[None])[0]

    def head(self, h: Tensor) -> Tensor:
        return self._head(h[None])[0]

    def running(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        if dtype != torch.float32:  # this settles which parameters must stay in fp32
            self._oracle.logits(Tokens((0,)), dtype)
        return self._oracle.running(dtype)

    @abstractmethod
    def _step(self, ids: Tensor, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _head(self, h: Tensor) -> Tensor: ...


class _Native(_Library):
    """transformers' own `MtpModel`, which finds its tensors by itself."""

    def __init__(self, parsed: Any, tensors: Mapping[str, Tensor]) -> None:
        model = library.load(parsed, tensors)
        text = model.config.get_text_config()
        if not (getattr(text, "num_mtp_layers", None) or "num_mtp_layers" in vars(text)):
            raise Skip("transformers has no MTP layer for the config, and the plugin names none")
        text.num_mtp_layers = 1  # the engine runs only the first
        # A class lists the MTP layer under the number that it has in the published model.
        listed = model._keys_to_ignore_on_load_unexpected or ()
        number = rf"layers\\.{text.num_hidden_layers}"
        patterns = [re.sub(r"layers\\?\.\d+", number, pattern) for pattern in listed]
        model._keys_to_ignore_on_load_unexpected = patterns
        model._weight_conversions = None  # all of the family's, not only those that it has used
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder, library.quiet():
            save_file(dict(tensors), Path(folder, "model.safetensors"))
            model.config.name_or_path = folder
            try:
                model.mtp = MtpModel.from_pretrained(model)
            except RuntimeError as error:
                raise Missing(f"the reference: {one_line(error)}") from error
        [layer] = model.mtp.layers
        model.mtp_mixer = getattr(layer, "hyper_connection_mixer", None)
        layer.hyper_connection_mixer = nn.Identity()
        super().__init__(model, model.mtp_mixer is not None)

    def _step(self, ids: Tensor, states: Tensor) -> Tensor:
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        h: Tensor = self._model.mtp.forward_layer(0, states, positions, None, input_ids=ids)
        return h

    def _head(self, h: Tensor) -> Tensor:
        model = self._model
        logits: Tensor = model.mtp._project_to_logits(model.mtp_mixer(h) if self._wide else h)
        return logits


class _OnTwin(_Library):
    """A model whose blocks and final norm are the layer's. The other norms are of that class."""

    def __init__(self, parsed: Any, tensors: Mapping[str, Tensor]) -> None:
        wide = "h_proj.weight" in tensors
        parts = "enorm", "hnorm", *(("e_proj", "h_proj") if wide else ("eh_proj",))
        own = {f"{part}.weight": part for part in parts}
        if absent := [name for name in own if name not in tensors]:
            raise Missing(f"the twin of an MTP layer needs the tensor {absent[0]}")
        model = library.load(parsed, {k: v for k, v in tensors.items() if k not in own})
        children = model.get_decoder().children()
        [norm] = [child for child in children if type(child).__name__.endswith("Norm")]
        model.mtp = nn.ModuleDict()
        for name, part in own.items():
            model.mtp[part] = deepcopy(norm) if "norm" in part else nn.Linear(1, 1, bias=False)
            model.mtp[part].weight = nn.Parameter(tensors[name].float())
        super().__init__(model, wide)

    def _step(self, ids: Tensor, states: Tensor) -> Tensor:
        own, decoder = self._model.mtp, self._model.get_decoder()
        embedded = own.enorm(self._model.get_input_embeddings()(ids))
        if not self._wide:
            both = own.eh_proj(torch.cat([embedded, own.hnorm(states)], -1))
            h: Tensor = decoder(inputs_embeds=both, use_cache=False)[0]
            return h
        streams = own.h_proj(own.hnorm(states.unflatten(2, (-1, embedded.shape[2]))))
        streams, seen = streams + own.e_proj(embedded)[:, :, None], list[Tensor]()
        with (
            decoder.layers[0].register_forward_pre_hook(lambda _, args: (streams, *args[1:])),
            decoder.layers[-1].register_forward_hook(lambda *call: seen.append(call[2])),
        ):
            decoder(ids, use_cache=False)
        return seen[0].flatten(2)

    def _head(self, h: Tensor) -> Tensor:
        if not self._wide:
            return cast(Tensor, self._model.get_output_embeddings()(h))
        last, ids = self._model.get_decoder().layers[-1], h.new_zeros(h.shape[:2]).long()
        with last.register_forward_hook(lambda *call: h.view_as(call[2])):
            return cast(Tensor, self._model(ids, use_cache=False).logits)
