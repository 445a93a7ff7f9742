"""The base class of every architecture's config."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from archzoo.errors import BadCheckpoint, Unsupported, describe, some
from archzoo.layers.rope_spec import RopeKeys, RopeSpec
from archzoo.quant.formats import detect
from archzoo.registry import wrappers
from archzoo.registry.limits import MAX_LAYERS

_POSITIVE = TypeAdapter(PositiveInt)
_PER_LAYER = "per_layer_config"
_FLOAT_TAGS = [{"__float__": name} for name in ("Infinity", "-Infinity", "NaN")]
"""How transformers saves the floats that JSON lacks."""
_UNSUPPORTED = {
    "quantization": detect.MLX_REFUSAL,
    _PER_LAYER: "per-layer overrides are read only beside the language model's own keys",
    "is_encoder_decoder": "only decoder-only models are supported",
    "add_cross_attention": "only decoder-only models are supported",
}
_READ_BY_CORE = {"is_causal", "dtype", "torch_dtype", "eos_token_id", *detect.KEYS, *_UNSUPPORTED}
_OUTERMOST = ("model_type", "architectures", "tie_word_embeddings", "mtp_config")
"""Keys for which a multimodal config has the last word over its section."""
_REFUSALS = ("literal_error", "none_required")
_EACH_LAYER = object()
T = TypeVar("T")

ByLayer = Annotated[list[T] | None, _EACH_LAYER]
"""A field that is null, or a list with exactly one entry for each of `num_hidden_layers`."""


def key(default: Any, *names: str) -> Any:
    """A field that config.json spells in other ways; the first name found wins.

    A dotted name reaches into a nested object. The field's own name is tried last.
    """
    paths = [AliasPath(*name.split(".")) if "." in name else name for name in names]
    return Field(default, validation_alias=AliasChoices(*paths))


class Config(BaseModel):
    """A family's config.json: one field for each key that it reads, with the family's default.

    A `RopeSpec` field is filled from the RoPE keys, in whichever spelling. To refuse values
    that the architecture cannot honour, type the field as a `Literal` or add a validator.
    """

    model_config = ConfigDict(extra="ignore", populate_by_name=True, protected_namespaces=())

    model_type: str | None = None
    architectures: list[str] | None = None
    max_position_embeddings: PositiveInt = 2048

    section: ClassVar[str | None] = None
    """The object in which a multimodal config.json keeps the language model's keys."""
    per_layer: ClassVar[tuple[str, ...]] = ()
    """The fields that the model reads through `layer(i)`, and so that may vary by layer."""

    _layers: dict[int, Self] = PrivateAttr(default_factory=dict)
    _lists_layers: bool = PrivateAttr(default=False)
    _wrapper: wrappers.Wrapper | None = PrivateAttr(default=None)
    """The multimodal model that this was taken from, unless the class reads that itself."""

    @property
    def has_per_layer_config(self) -> bool:
        """Whether config.json has that key, even if it is empty. Validators cannot ask yet."""
        return self._lists_layers

    @property
    def _section(self) -> str | None:
        return self.section if self._wrapper is None else wrappers.SECTION

    def layer(self, i: int) -> Self:
        """This config with block `i`'s entry of `per_layer_config` applied."""
        return self._layers.get(i, self)

    @classmethod
    def _parse(cls, raw: Mapping[str, Any], wrapper: wrappers.Wrapper | None = None) -> Self:
        """A family's validators see the language model's keys, with special floats decoded."""
        own = _decode_floats(dict(raw))
        if wrapper is None:
            own = cls._language_model(own)
        else:
            _refuse_unsupported(own)
            own = wrapper.language_model(own)
        listed, overrides = _PER_LAYER in own, own.pop(_PER_LAYER, None) or {}
        config = cls._validated(own, "config.json")
        config._lists_layers, config._wrapper = listed, wrapper
        if not isinstance(overrides, dict):
            raise BadCheckpoint(f"config.json: {_PER_LAYER} must be an object of layers' numbers")
        count = min(getattr(config, "num_hidden_layers", MAX_LAYERS), MAX_LAYERS)
        for index, changes in overrides.items():
            where = f"config.json: {_PER_LAYER}[{index!s:.20}]"
            number = int(index) if re.fullmatch(r"\d{1,9}", str(index)) else count
            if number >= count or not isinstance(changes, dict):
                raise BadCheckpoint(f"{where} must be an object for a layer from 0 to {count - 1}")
            config._layers[number] = config._overridden(own, changes, where)
        return config

    @classmethod
    def _language_model(cls, raw: dict[str, Any]) -> dict[str, Any]:
        if cls.section is None or (inner := raw.get(cls.section)) is None:
            return raw
        if not isinstance(inner, dict):
            raise BadCheckpoint(f"config.json: {cls.section} must be an object, not {inner!r:.80}")
        _refuse_unsupported(raw)
        return inner | {name: raw[name] for name in _OUTERMOST if raw.get(name) is not None}

    def _overridden(self, raw: dict[str, Any], changes: dict[str, Any], where: str) -> Self:
        """One layer's config. A change that the model would not follow is refused."""
        fields = type(self).model_fields
        spellings = [{str(p[0]) for p in _paths(*item) if len(p) == 1} for item in fields.items()]
        replaced = {name for names in spellings if names & changes.keys() for name in names}
        kept = {name: value for name, value in raw.items() if name not in replaced}
        layer = self._validated(kept | changes, where)
        changed = {name for name in fields if getattr(layer, name) != getattr(self, name)}
        unread = changes.keys() - self._keys()
        changed |= {name for name in unread if changes[name] not in (raw.get(name), [])}
        if refused := sorted(changed - set(self.per_layer)):
            raise Unsupported(f"{where}: this architecture cannot vary {some(refused)} by layer")
        return layer

    @classmethod
    def _validated(cls, raw: dict[str, Any], where: str) -> Self:
        try:
            return cls.model_validate(dict(raw))
        except ValidationError as error:
            refused = any(item["type"] in _REFUSALS for item in error.errors())
            note = " (this architecture cannot honour other values)" if refused else ""
            kind = Unsupported if refused else BadCheckpoint
            raise kind(f"{where}: {describe(error)}{note}") from None

    @classmethod
    def _keys(cls) -> set[str]:
        """The top-level keys that this class or core reads."""
        names = _READ_BY_CORE | ({cls.section} if cls.section else set())
        for name, field in cls.model_fields.items():
            if field.annotation is RopeSpec:
                names |= _rope_keys(field)._names()
            names |= {str(path[0]) for path in _paths(name, field)}
        return names

    @model_validator(mode="before")
    @classmethod
    def _read_shared_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        raw = cls._language_model(raw)
        _refuse_unsupported(raw)
        ropes = {}
        for name, field in cls.model_fields.items():
            if field.annotation is RopeSpec and not isinstance(raw.get(name), RopeSpec):
                default = RopeSpec() if field.is_required() else field.default
                ropes[name] = _rope_keys(field)._read(raw, default, cls._max_length(raw))
        return raw | ropes

    @field_validator("*")
    @classmethod
    def _refuse_nan(cls, value: Any) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, float) and math.isnan(item) for item in items):
            raise ValueError("Input should be a number")
        return value

    @model_validator(mode="after")
    def _one_entry_a_layer(self) -> Self:
        for name, field in type(self).model_fields.items():
            if _EACH_LAYER in field.metadata and (entries := getattr(self, name)) is not None:
                count = getattr(self, "num_hidden_layers", len(entries))
                if len(entries) != count:
                    raise ValueError(
                        f"{name} has {len(entries)} entries, but num_hidden_layers is {count}"
                    )
        return self

    @classmethod
    def _max_length(cls, raw: dict[str, Any]) -> int:
        field = cls.model_fields["max_position_embeddings"]
        for path in _paths("max_position_embeddings", field):
            value: Any = raw
            for part in path:
                value = value.get(part) if isinstance(value, dict) else None
            try:
                return _POSITIVE.validate_python(value)
            except ValidationError:
                continue  # absent, or wrong in a way that the field itself will report
        return int(field.default)


class WindowedConfig(Config):
    """A config whose layers each see either a window or the whole sequence.

    `layer_types` says which. Where config.json lacks it, the family's rule in `slides` does.
    """

    num_hidden_layers: int
    sliding_window: int | None = 4096
    layer_types: ByLayer[Literal["full_attention", "sliding_attention"]] = None

    def slides(self, i: int) -> bool:
        """Whether block `i` has the window when there are no `layer_types`."""
        return True

    def window(self, i: int) -> int | None:
        """Block `i`'s window, or None if it sees everything."""
        types = self.layer_types
        slides = self.slides(i) if types is None else types[i] == "sliding_attention"
        return self.layer(i).sliding_window if slides else None


def _decode_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value in _FLOAT_TAGS:
        return float(value["__float__"])
    return {name: _decode_floats(item) for name, item in value.items()}


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    for name, reason in _UNSUPPORTED.items():
        if raw.get(name):
            raise Unsupported(f"config.json: {name}: {reason}")
    if raw.get("is_causal") is False:
        raise Unsupported("config.json: is_causal=False: only causal attention is supported")


def _rope_keys(field: FieldInfo) -> RopeKeys:
    return next((item for item in field.metadata if isinstance(item, RopeKeys)), RopeKeys())


def _paths(name: str, field: FieldInfo) -> list[list[str | int]]:
    alias = field.validation_alias or name
    choices = alias if isinstance(alias, AliasChoices) else AliasChoices(alias)
    return [*choices.convert_to_aliases(), [name]]
