"""RoPE settings, read from the old and the new config spellings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from archzoo.errors import describe

_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "dynamic": ("factor", "original_length"),
    "yarn": ("factor", "original_length"),
    "llama3": ("factor", "original_length", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "original_length", "short_factor", "long_factor"),
}
_RENAMED = {
    "rope_type": "kind",
    "rope_theta": "theta",
    "partial_rotary_factor": "partial",
    "original_max_position_embeddings": "original_length",
}
_INERT = ("type", "finetuned")


class RopeSpec(BaseModel):
    """RoPE settings. As a config field's default, it states the family's defaults.

    `partial` is the share of each head that is rotated. Where the default leaves it None, the
    family has no partial RoPE and a config that asks for it is refused.

    The kind "proportional" keeps the pairs and frequencies of a whole head, and rotates only the
    fastest `partial` of them. A config may ask for it only where it is the family's default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    theta: PositiveFloat = 10000.0
    partial: float | None = Field(default=None, gt=0, le=1)
    interleaved: bool = False
    kind: Literal["default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"] = (
        "default"
    )
    factor: PositiveFloat | None = None
    original_length: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat = 1.0
    """YaRN's: it multiplies the default `attention_factor`. transformers ignores this key."""
    extrapolation_factor: float = Field(default=1.0, ge=0, le=1)
    """YaRN's: how much of the unscaled frequency the fast dimensions keep."""
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if missing := [name for name in _NEEDS[self.kind] if getattr(self, name) is None]:
            raise ValueError(f"{self.kind} scaling needs {', '.join(missing)}")
        if self.kind != "yarn" and (self.attn_factor, self.extrapolation_factor) != (1, 1):
            raise ValueError("attn_factor and extrapolation_factor belong to yarn scaling")
        return self


@dataclass(frozen=True)
class RopeKeys:
    """Where a family keeps its RoPE settings: `Annotated[RopeSpec, RopeKeys(...)]`.

    `theta`, `partial` and `scaling` name the old top-level keys (None: there is none).
    `layer_type` picks an entry of a `rope_parameters` that is nested by layer type. `kinds` pairs
    the family's own names for a kind of scaling with the usual ones. `inert` names keys of the
    table that change nothing for text.
    """

    theta: str | None = "rope_theta"
    partial: str | None = "partial_rotary_factor"
    scaling: str | None = "rope_scaling"
    layer_type: str | None = None
    kinds: tuple[tuple[str, str], ...] = ()
    inert: tuple[str, ...] = ()

    def _names(self) -> set[str]:
        shared = {"rope_parameters", "rope_is_neox_style", "original_max_position_embeddings"}
        return shared | {name for name in (self.theta, self.partial, self.scaling) if name}

    def _read(self, raw: Mapping[str, Any], default: RopeSpec, max_length: int) -> RopeSpec:
        found = {"theta": raw.get(self.theta or ""), "partial": raw.get(self.partial or "")}
        values = default.model_dump() | _present(found)
        # As in transformers, the old table wins over the new one; its base may be in either.
        new = self._table(raw, "rope_parameters")
        old = self._table(raw, self.scaling)
        if old:
            new = {name: new[name] for name in ("theta", "partial") if name in new}
        values |= new | old
        if (half := raw.get("rope_is_neox_style")) is not None:
            if not isinstance(half, bool):
                raise ValueError(f"rope_is_neox_style must be true or false, not {half!r}")
            values["interleaved"] = not half
        if default.partial is None and values["partial"] not in (None, 1):
            raise ValueError(
                f"partial_rotary_factor={values['partial']!r}: this family has no partial RoPE"
            )
        if values["kind"] == "proportional" != default.kind:
            raise ValueError("rope_type='proportional': these layers have no proportional RoPE")
        if values["kind"] == "dynamic":
            values["original_length"] = max_length
        elif values["kind"] != "default":
            outer = None if self.layer_type else raw.get("original_max_position_embeddings")
            values["original_length"] = length = outer or values["original_length"] or max_length
            implied = values["kind"] in ("yarn", "longrope") and values["factor"] is None
            if implied and isinstance(length, int) and length > 0:
                values["factor"] = max_length / length
        try:
            return RopeSpec(**values)
        except ValidationError as error:
            problem = describe(error)
            for theirs, ours in _RENAMED.items():
                problem = problem.replace(f"{ours}=", f"{theirs}=")
            raise ValueError(f"RoPE settings (rope_parameters, rope_scaling): {problem}") from None

    def _table(self, raw: Mapping[str, Any], name: str | None) -> dict[str, Any]:
        table = raw.get(name or "")
        if table is None:
            return {}
        if not isinstance(table, Mapping):
            raise ValueError(f"{name} must be an object or null, not {table!r}")
        if any(isinstance(value, Mapping) for value in table.values()):
            if self.layer_type is None:
                raise ValueError(f"{name} is nested by layer type, which this family is not")
            table = table.get(self.layer_type) or {}
            if not isinstance(table, Mapping):
                raise ValueError(f"{name}.{self.layer_type} must be an object, not {table!r}")
        elif self.layer_type is not None and self.scaling is None:
            # One flat table for all layer types reads as the old top-level keys do.
            table = {"rope_theta": table.get(self.theta or "")}
        inert = *_INERT, *self.inert
        values = _present({_RENAMED.get(k) or k: v for k, v in table.items() if k not in inert})
        if (kind := values.get("kind", table.get("type"))) is not None:
            values["kind"] = dict(self.kinds).get(str(kind), kind)
        elif "factor" in values:
            raise ValueError(f"{name} has a factor but no rope_type")
        return values


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
