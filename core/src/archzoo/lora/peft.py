"""A PEFT LoRA adapter's tensors, sorted by role under the base model's module names."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from archzoo.checkpoint.readers import reading
from archzoo.checkpoint.source import Source
from archzoo.errors import BadCheckpoint, BadRequest
from archzoo.lora.config import CONFIG, AdapterConfig
from archzoo.lora.names import unwrap_peft
from archzoo.registry.reader import StoredTensor
from archzoo.registry.weight_map import CLASSIFIERS

_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
_ADDED_ROWS = re.compile(r"(?:.*\.)?(input|output)_embeddings(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")
_UNUSED = re.compile(r"\.(original_module\.|lora_velora_embed|lora_monteclora_sampler)")
"""The frozen copy of one of `modules_to_save`, and state that only training reads."""


class LoraTensors(NamedTuple):
    """One pair of factors. A module has several if `target_parameters` names several."""

    module: str
    a: StoredTensor
    b: StoredTensor
    magnitude: StoredTensor | None
    """DoRA's norm for each output."""


class AdapterTensors:
    """Headers only. The tensors, not `target_modules`, say what is adapted."""

    def __init__(self, name: str, config: AdapterConfig, tensors: Iterable[StoredTensor]) -> None:
        self.name, self.config = name, config
        self.replacements: dict[str, StoredTensor] = {}
        """Tensors that take the place of the base's, by parameter name."""
        self.token_rows: dict[str, StoredTensor] = {}
        """The rows of `trainable_token_indices`, by module name."""
        self.added_rows: dict[str, StoredTensor] = {}
        """Added tokens' rows of the "input" and "output" embeddings, where those come alone."""
        by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in tensors:
            name = unwrap_peft(tensor.name)
            if _UNUSED.search(name):
                continue
            if tensor.dtype is None:
                raise BadCheckpoint(f"{tensor.name} is {tensor.dtype_name}, but should be a float")
            if found := _LORA.fullmatch(name):
                _put(by_module[found[1]], found[2], tensor)
            elif found := _TOKEN_ROWS.fullmatch(name):
                _put(self.token_rows, _WRAPPER.sub("", found[1]), tensor)
            elif found := _ADDED_ROWS.fullmatch(name):
                _put(self.added_rows, found[1], tensor)
            else:  # PEFT may save an embedding both as a module to save and as a layer
                self.replacements[_WRAPPER.sub("", name)] = tensor
        self.loras = [self._complete(module, parts) for module, parts in by_module.items()]

    @property
    def labels(self) -> int | None:
        """Those of the classifier that it brings, as a reward model trained with LoRA does."""
        heads = (self.replacements.get(f"{name}.weight") for name in CLASSIFIERS)
        return next((h.shape[0] for h in heads if h is not None and len(h.shape) == 2), None)

    def sample(self) -> list[object]:
        """Enough to tell it from another adapter."""
        others = self.replacements, self.token_rows, self.added_rows
        tensors = [lora.b for lora in self.loras] or [t for own in others for t in own.values()]
        return [
            self.config,
            [lora.module for lora in self.loras],
            *(t.read() for t in tensors[-1:]),
        ]

    def _complete(self, module: str, parts: dict[str, StoredTensor]) -> LoraTensors:
        wanted = {"A", "B", *["magnitude_vector"] * self.config.use_dora}
        if missing := wanted - parts.keys():
            why = (
                "which use_dora needs" if missing.isdisjoint("AB") else "the other factor's partner"
            )
            raise BadCheckpoint(f"the adapter lacks {module}.lora_{min(missing)}, {why}")
        if parts.keys() - wanted:
            raise BadCheckpoint(
                f"the adapter has {parts['magnitude_vector'].name}, but {CONFIG} lacks use_dora"
            )
        name = _WRAPPER.sub("", module)
        return LoraTensors(name, parts["A"], parts["B"], parts.get("magnitude_vector"))


class AdapterFiles(AdapterTensors):
    def __init__(self, source: Source, maybe_merged: bool = False) -> None:
        super().__init__(source.name, AdapterConfig.read(source), stored_tensors(source))
        self.source, self.maybe_merged = source, maybe_merged
        """It was found in the model's folder, where people also save the result of merging it."""


def live_adapter(model: Any, name: str) -> AdapterTensors:
    """What `save_pretrained` would write of a PEFT model's active adapter."""
    if not hasattr(model, "peft_config"):
        raise BadRequest(f"an adapter is a folder, a hub id or a PEFT model, not {model!r:.60}")
    from peft import get_peft_model_state_dict

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise BadRequest(f"the PEFT model must have one active adapter, not {list(active)}")
    raw = json.loads(json.dumps(model.peft_config[active[0]].to_dict(), default=sorted))
    state = get_peft_model_state_dict(model, None, active[0], save_embedding_layers=False)
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    tensors = [
        StoredTensor(key, tuple(value.shape), "F32", value.detach().float().cpu)
        for key, value in whole.items()
    ]
    return AdapterTensors(name, AdapterConfig.parse(raw, name), tensors)


def stored_tensors(source: Source) -> list[StoredTensor]:
    """The contents of an adapter's weights file."""
    names = [f"adapter_model{suffix}" for suffix in source.readers.suffixes]
    if source.named_file not in (None, CONFIG):
        names = [str(source.named_file)]
    for name in names:
        if (path := source.find(name)) is not None:
            with reading(path):
                return list(source.readers.of(name).tensors(path, source.options))
    raise BadCheckpoint(f"the adapter {source.name} has no {names[0]}")


def _put(tensors: dict[str, StoredTensor], key: str, tensor: StoredTensor) -> None:
    if (first := tensors.setdefault(key, tensor)) is not tensor:
        raise BadCheckpoint(f"the adapter holds one tensor twice: {first.name} and {tensor.name}")
