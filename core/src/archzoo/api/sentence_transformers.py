"""Following a sentence-transformers folder: its prompts, pooling and the layers after it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from posixpath import join, normpath
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor

from archzoo.api import prompts as given
from archzoo.api.pooling import Layer, Pooler, l2_normalize
from archzoo.api.requests import Input, RequestBuilder
from archzoo.checkpoint.discovery import inner_path
from archzoo.checkpoint.readers import reading
from archzoo.checkpoint.source import Source
from archzoo.errors import ArchzooError, BadCheckpoint, BadRequest, Unsupported, describe, some
from archzoo.tokenizer.tokenizer import Tokenizer

_MODULES, _MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = "sentence_bert_config.json"
_REMEDY = "to pool the model's own output instead, pass pooling='last' or 'mean'"
_MODES = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
"""Each mode's name in `Pooler`, and its flag in older configs, whose results join in this order."""
_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
}
_INERT_ARGUMENTS = {
    "trust_remote_code",
    "padding_side",
    "dtype",
    "torch_dtype",
    "attn_implementation",
}


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name; with its module, if sentence-transformers does not have it."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type

    def file(self, name: str) -> str:
        return normpath(join(inner_path(self.path, _MODULES), name))


class _ModelConfig(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _Modality(BaseModel):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state"] = "last_hidden_state"


class _Processing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    chat_template: dict[str, Any] = {}


class _TransformerConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing = _Processing()


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _VectorConfig(BaseModel):
    """Of a module that could also act on each token's vector."""

    model_config = ConfigDict(extra="forbid")

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseConfig(_VectorConfig):
    in_features: int | None = None
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


Settings = TypeVar("Settings", bound=BaseModel)


class Embedder:
    """Reads its files at once. What it cannot follow is raised only when it is used."""

    def __init__(self, source: Source, hidden: int, device: torch.device) -> None:
        self._source, self._device = source, device
        self._failure: tuple[type[ArchzooError], str] | None = None
        try:
            self._read(hidden)
        except ArchzooError as error:
            self._failure = type(error), f"{source.name}: {error}; {_REMEDY}"

    @classmethod
    def of(cls, source: Source, hidden: int, device: torch.device) -> "Embedder | None":
        return cls(source, hidden, device) if source.matching([_MODULES]) else None

    def prepare(
        self,
        builder: RequestBuilder,
        prompts: given.Prompts,
        prompt_name: str | None,
        add_special_tokens: bool,
    ) -> tuple[list[Input], Pooler]:
        """The inputs, with the folder's prompt before each text, and how to pool them."""
        if self._failure is not None:
            raise self._failure[0](self._failure[1])
        prefix, text, config = self._prefix(prompt_name), builder.text, self._transformer
        items, pooler = given.listed(prompts), self._pooler
        if prefix and not all(isinstance(item, str) for item in items):
            if prompt_name is not None or any(isinstance(item, str) for item in items):
                raise BadRequest(f"the prompt {prefix!r:.60} can go only before texts, not ids")
            prefix = ""
        as_chat = "message" in config.modality_config
        items = [
            self._text(text, prefix, item) if isinstance(item, str) else item for item in items
        ]
        inputs = builder.read(items, add_special_tokens and not as_chat)
        if prefix and not (self._include_prompt or as_chat):
            [ids] = text.encode([self._text(text, prefix, "")], add_special_tokens)
            pooler = replace(pooler, skip=len(ids) - (ids[-1] in text.tokenizer.all_special_ids))
        for index, length in enumerate(len(prompt.ids) for prompt in inputs):
            if length <= pooler.skip:
                raise BadRequest(f"prompt {index} is empty; it needs at least one token")
            if length > (config.max_seq_length or length):
                raise BadRequest(
                    f"prompt {index} has {length} tokens, but max_seq_length in "
                    f"{_TRANSFORMER_CONFIG} is {config.max_seq_length}; shorten or split it"
                )
        return inputs, pooler

    def _prefix(self, name: str | None) -> str:
        known = self._model.prompts
        if name is not None and not (isinstance(name, str) and name in known):
            names = some(sorted(known)) if known else "none"
            raise BadRequest(f"prompt_name={name!r:.40} is unknown; the checkpoint has {names}")
        return known.get(name or self._model.default_prompt_name or "") or ""

    def _text(self, tokenizer: Tokenizer, prefix: str, text: str) -> str:
        config = self._transformer
        if config.do_lower_case:
            prefix, text = prefix.lower(), text.lower()
        if "message" not in config.modality_config:
            return prefix + text
        system = [{"role": "system", "content": prefix}] if prefix else []
        options = {"add_generation_prompt": False, **config.processing_kwargs.chat_template}
        return tokenizer.render([*system, {"role": "user", "content": text}], options)

    def _read(self, hidden: int) -> None:
        try:
            modules = TypeAdapter(list[_Module]).validate_json(self._source.text(_MODULES) or "")
        except ValidationError as error:
            raise BadCheckpoint(f"{_MODULES}: {describe(error)}") from None
        modules = [module for module in modules if module.kind != "Dropout"]
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or modules[0].file("") != ".":
            raise Unsupported(
                f"{_MODULES} lists {some(kinds)}, but embed needs a Transformer in the folder "
                "itself and then a Pooling"
            )
        self._model = self._settings(_ModelConfig, _MODEL_CONFIG)
        self._transformer = self._settings(_TransformerConfig, _TRANSFORMER_CONFIG)
        self._refuse_other_model()
        modes = self._read_pooling(modules[1].file("config.json"))
        width, layers = hidden * len(modes), list[Layer]()
        for module in modules[2:]:
            layer, width = self._read_layer(module, width)
            layers.append(layer)
        if layers[-1:] == [l2_normalize]:  # `embed` has an option for that
            layers.pop()
        width = min(width, self._model.truncate_dim or width)
        self._pooler = Pooler(modes, width, [*layers, lambda vector: vector[:width]])

    def _refuse_other_model(self) -> None:
        """These make sentence-transformers run another model or tokenizer than the one loaded."""
        for key, stated in (self._transformer.model_extra or {}).items():
            passed_on = key.endswith(("_args", "_kwargs")) and isinstance(stated, Mapping)
            if passed_on and (names := sorted(stated.keys() - _INERT_ARGUMENTS)):
                raise Unsupported(f"{_TRANSFORMER_CONFIG}: {key} sets {some(names)}")
        code = (self._source.json("config.json") or {}).get("auto_map")
        if isinstance(code, Mapping) and "AutoModel" in code:
            raise Unsupported(
                f"it embeds with code of its own ({code['AutoModel']!s:.80}), "
                "whose attention may not be causal"
            )

    def _read_pooling(self, name: str) -> list[str]:
        if not self._source.matching([name]):
            raise BadCheckpoint(f"{name} is missing")
        config = self._settings(_PoolingConfig, name)
        self._include_prompt, flags = config.include_prompt, config.model_extra or {}
        modes = config.pooling_mode or [m for m, (_, flag) in _MODES.items() if flags.get(flag)]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        known_flags = {flag for _, flag in _MODES.values()}
        other_flags = {key for key in flags if key.startswith("pooling_mode") and flags[key]}
        if unknown := (set(modes) - _MODES.keys()) | (other_flags - known_flags):
            raise Unsupported(f"{name}: the pooling {some(sorted(unknown))} is not supported")
        return [_MODES[mode][0] for mode in modes]

    def _read_layer(self, module: _Module, width: int) -> tuple[Layer, int]:
        """A module after the pooling, and the size of its output."""
        match module.kind:
            case "Dense":
                config = self._settings(_DenseConfig, module.file("config.json"))
                return self._read_dense(module, config, width), config.out_features
            case "LayerNorm":
                shapes = {"norm.weight": (width,), "norm.bias": (width,)}
                weight, bias = map(self._read_weights(module, shapes).get, shapes)
                return lambda x: F.layer_norm(x, x.shape, weight, bias), width
            case "Normalize":
                if module.file("") != ".":
                    self._settings(_VectorConfig, module.file("config.json"))
                return l2_normalize, width
        raise Unsupported(f"the sentence-transformers module {module.kind:.80} is not supported")

    def _read_dense(self, module: _Module, config: _DenseConfig, width: int) -> Layer:
        name, shape = config.activation_function, (config.out_features, width)
        activation = _ACTIVATIONS.get(name.rpartition(".")[2])
        if activation is None or not name.startswith("torch.nn."):
            raise Unsupported(f"{module.path}: the activation {name:.80} is not supported")
        shapes: dict[str, Sequence[int]] = {"linear.weight": shape}
        if config.bias:
            shapes["linear.bias"] = shape[:1]
        if config.use_residual and config.out_features != width:
            shapes["residual.weight"] = shape
        own = self._read_weights(module, shapes)

        def dense(x: Tensor) -> Tensor:
            out = activation(F.linear(x, own["linear.weight"], own.get("linear.bias")))
            if not config.use_residual:
                return out
            return out + (F.linear(x, own["residual.weight"]) if "residual.weight" in own else x)

        return dense

    def _read_weights(
        self, module: _Module, shapes: Mapping[str, Sequence[int]]
    ) -> dict[str, Tensor]:
        source, device = self._source, self._device
        names = [module.file(name) for name in ("model.safetensors", "pytorch_model.bin")]
        [path] = source.find_all((source.matching(names) or names)[:1])
        with reading(path):
            stored = {t.name: t for t in source.readers.of(path.name).tensors(path, source.options)}
            if (found := {name: tuple(t.shape) for name, t in stored.items()}) != shapes:
                raise BadCheckpoint(f"{path} holds {found!s:.200}, but must hold {shapes}")
            return {k: t.read().to(device, torch.float32, copy=True) for k, t in stored.items()}

    def _settings(self, kind: type[Settings], name: str) -> Settings:
        try:
            return kind.model_validate(self._source.json(name) or {})
        except ValidationError as error:
            raise Unsupported(f"{name}: {describe(error)}") from None
