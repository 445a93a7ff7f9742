"""The base class of every architecture's config."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from archzoo.errors import ArchzooError, describe
from archzoo.layers.rope_spec import RopeKeys, RopeSpec
from archzoo.quant.formats import detect

_POSITIVE = TypeAdapter(PositiveInt)
_UNSUPPORTED = {
    "quantization": "checkpoints quantised by MLX or in Mistral's own layout are not supported",
    "per_layer_config": "per-layer overrides are not supported",
    "is_encoder_decoder": "only decoder-only models are supported",
    "add_cross_attention": "only decoder-only models are supported",
}
_READ_BY_CORE = {"is_causal", "dtype", "torch_dtype", "eos_token_id", *detect.KEYS, *_UNSUPPORTED}
_OUTERMOST = ("model_type", "architectures", "tie_word_embeddings")
"""Keys for which a multimodal config has the last word over its section."""
_REFUSALS = ("literal_error", "none_required")


def key(default: Any, *names: str) -> Any:
    """A field that config.json spells in other ways; the first name found wins.

    A dotted name reaches into a nested object. The field's own name is tried last.
    """
    paths = [AliasPath(*name.split(".")) if "." in name else name for name in names]
    return Field(default, validation_alias=AliasChoices(*paths))


class Config(BaseModel):
    """A family's config.json: one field for each key that it reads, with the family's default.

    A `RopeSpec` field is filled from the rotary keys, in whichever spelling. To refuse values
    that the architecture cannot honour, type the field as a `Literal` or add a validator.
    """

    model_config = ConfigDict(
        extra="ignore", populate_by_name=True, allow_inf_nan=False, protected_namespaces=()
    )

    model_type: str | None = None
    architectures: list[str] | None = None
    max_position_embeddings: PositiveInt = 2048

    section: ClassVar[str | None] = None
    """The object in which a multimodal config.json keeps the language model's keys."""

    @classmethod
    def _parse(cls, raw: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(raw))
        except ValidationError as error:
            refused = any(item["type"] in _REFUSALS for item in error.errors())
            note = " (this architecture cannot honour other values)" if refused else ""
            raise ArchzooError(f"config.json: {describe(error)}{note}") from None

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
        _refuse_unsupported(raw)
        if cls.section is not None and (inner := raw.get(cls.section)) is not None:
            if not isinstance(inner, dict):
                raise ValueError(f"{cls.section} must be an object, not {inner!r}")
            _refuse_unsupported(inner)
            raw = inner | {name: raw[name] for name in _OUTERMOST if raw.get(name) is not None}
        ropes = {}
        for name, field in cls.model_fields.items():
            if field.annotation is RopeSpec and not isinstance(raw.get(name), RopeSpec):
                default = RopeSpec() if field.is_required() else field.default
                ropes[name] = _rope_keys(field)._read(raw, default, cls._max_length(raw))
        return raw | ropes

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
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, i: int) -> bool:
        """Whether block `i` has the window when there are no `layer_types`."""
        return True

    def window(self, i: int) -> int | None:
        """Block `i`'s window, or None if it sees everything."""
        types = self.layer_types
        slides = self.slides(i) if types is None else types[i] == "sliding_attention"
        return self.sliding_window if slides else None

    @model_validator(mode="after")
    def _one_type_a_layer(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, "
                f"but num_hidden_layers is {self.num_hidden_layers}"
            )
        return self


def _refuse_unsupported(raw: Mapping[str, Any]) -> None:
    for name, reason in _UNSUPPORTED.items():
        if raw.get(name):
            raise ValueError(f"{name}: {reason}")
    if raw.get("is_causal") is False:
        raise ValueError("is_causal=False: only causal attention is supported")


def _rope_keys(field: FieldInfo) -> RopeKeys:
    return next((item for item in field.metadata if isinstance(item, RopeKeys)), RopeKeys())


def _paths(name: str, field: FieldInfo) -> list[list[str | int]]:
    alias = field.validation_alias or name
    choices = alias if isinstance(alias, AliasChoices) else AliasChoices(alias)
    return [*choices.convert_to_aliases(), [name]]
