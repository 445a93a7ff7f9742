"""The base class of every architecture's config."""

from collections.abc import Mapping
from typing import Any, Self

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

_POSITIVE = TypeAdapter(PositiveInt)
_UNSUPPORTED = {
    "quantization_config": "quantised checkpoints are not supported",
    "compression_config": "compressed checkpoints are not supported",
    "quantization": "quantised checkpoints are not supported",
    "per_layer_config": "per-layer overrides are not supported",
    "is_encoder_decoder": "only decoder-only models are supported",
    "add_cross_attention": "only decoder-only models are supported",
}
_READ_BY_CORE = {"is_causal", "dtype", "torch_dtype", "eos_token_id", *_UNSUPPORTED}


def key(default: Any, *names: str) -> Any:
    """A field that config.json spells in other ways; the first name found wins.

    A dotted name reaches into a nested object. The field's own name is tried last.
    """
    paths = [AliasPath(*name.split(".")) if "." in name else name for name in names]  # type: ignore[arg-type]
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

    @classmethod
    def _parse(cls, raw: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(raw))
        except ValidationError as error:
            raise ArchzooError(f"config.json: {describe(error)}") from None

    @classmethod
    def _keys(cls) -> set[str]:
        """The top-level keys that this class or core reads."""
        names = set(_READ_BY_CORE)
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
        for name, reason in _UNSUPPORTED.items():
            if value := raw.get(name):
                method = value.get("quant_method") if isinstance(value, dict) else None
                raise ValueError(f"{name}{f' ({method})' if method else ''}: {reason}")
        if raw.get("is_causal") is False:
            raise ValueError("is_causal=False: only causal attention is supported")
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


def _rope_keys(field: FieldInfo) -> RopeKeys:
    return next((item for item in field.metadata if isinstance(item, RopeKeys)), RopeKeys())


def _paths(name: str, field: FieldInfo) -> list[list[str | int]]:
    alias = field.validation_alias or name
    choices = alias if isinstance(alias, AliasChoices) else AliasChoices(alias)
    return [*choices.convert_to_aliases(), [name]]
