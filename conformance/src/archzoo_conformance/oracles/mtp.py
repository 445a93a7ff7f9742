"""References for an MTP layer, and the real model that it is checked with."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_layers import MtpModel

from archzoo import Architecture
from archzoo_conformance.errors import Mismatch, Missing, Skip, one_line
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.base import Oracle
from archzoo_conformance.oracles.draft import DraftOracle
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.references import PlainDraft, Twin
from archzoo_conformance.scenarios import Tokens

_JOINT = "enorm.weight", "hnorm.weight", "eh_proj.weight"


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
    return DraftOracle(given, name, [], partial(_hidden_states, model))


def _hidden_states(model: Oracle, ids: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """What enters each block and leaves the last, and then what the final norm gives."""
    *stages, head = model.trace(Tokens(tuple(ids)), dtype)
    normed = [call.output for call in head.calls if call.part == "norm"][-1:]
    return [state.to(dtype) for state in (*(stage.output for stage in stages), *normed)]


class _Library(PlainDraft):
    """`step` includes the layer's last norm."""

    def __init__(self, modules: nn.ModuleDict) -> None:
        self._by_dtype = {torch.float32: modules.eval()}

    @property
    def _modules(self) -> Any:
        """Only parameters change dtype, as in the model's own reference."""
        if self.dtype not in self._by_dtype:
            self._by_dtype[self.dtype] = own = deepcopy(self._by_dtype[torch.float32])
            for parameter in own.parameters():
                parameter.data = parameter.data.to(self.dtype)
        return self._by_dtype[self.dtype]

    def read(self, hidden_states: Sequence[Tensor]) -> Tensor:
        return hidden_states[-1]

    def head(self, h: Tensor) -> Tensor:
        logits: Tensor = self._modules.model.get_output_embeddings()(h)
        return logits


class _Native(_Library):
    """transformers' own `MtpModel`, which finds its tensors by itself."""

    def __init__(self, parsed: Any, tensors: Mapping[str, Tensor]) -> None:
        model = library.load(parsed, tensors)
        if not getattr(text := model.config.get_text_config(), "num_mtp_layers", None):
            raise Skip("transformers has no MTP layer for the config, and the plugin names none")
        text.num_mtp_layers = 1  # the engine runs only the first
        # A class lists the MTP layer under the number that it has in the published model.
        listed = model._keys_to_ignore_on_load_unexpected or ()
        number = rf"layers\\.{text.num_hidden_layers}"
        patterns = [re.sub(r"layers\\?\.\d+", number, pattern) for pattern in listed]
        model._keys_to_ignore_on_load_unexpected = patterns
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder, library.quiet():
            save_file(dict(tensors), Path(folder, "model.safetensors"))
            model.config.name_or_path = folder
            try:
                layer = MtpModel.from_pretrained(model)
            except RuntimeError as error:
                raise Missing(f"the reference: {one_line(error)}") from error
        super().__init__(nn.ModuleDict({"model": model, "layer": layer}))

    def step(self, ids: Tensor, states: Tensor) -> Tensor:
        positions = torch.arange(1, len(ids) + 1)[None]
        with library.quiet():
            h: Tensor = self._modules.layer.forward_layer(
                0, states[None], positions, None, input_ids=ids[None]
            )
        return h[0]


class _OnTwin(_Library):
    """A model whose blocks and final norm are the layer's. The other norms are of that class."""

    def __init__(self, parsed: Any, tensors: Mapping[str, Tensor]) -> None:
        if absent := [name for name in _JOINT if name not in tensors]:
            raise Missing(f"the twin of an MTP layer needs the tensor {absent[0]}")
        model = library.load(parsed, {k: v for k, v in tensors.items() if k not in _JOINT})
        children = model.get_decoder().children()
        [norm] = [child for child in children if type(child).__name__.endswith("Norm")]
        modules = nn.ModuleDict({"model": model, "enorm": deepcopy(norm), "hnorm": deepcopy(norm)})
        modules["eh_proj"] = nn.Module()
        for name in _JOINT:
            modules[name.partition(".")[0]].weight = nn.Parameter(tensors[name].float())
        super().__init__(modules)

    def step(self, ids: Tensor, states: Tensor) -> Tensor:
        own = self._modules
        both = torch.cat([own.enorm(own.model.get_input_embeddings()(ids)), own.hnorm(states)], -1)
        inputs = F.linear(both, own.eh_proj.weight)[None]
        with library.quiet():
            h: Tensor = own.model.get_decoder()(inputs_embeds=inputs, use_cache=False)[0]
        return h[0]
