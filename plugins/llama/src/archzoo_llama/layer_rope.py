"""A config whose `rope_parameters` holds a table for each type of layer."""

from typing import Annotated, Any, ClassVar

from pydantic import model_validator

from archzoo import Unsupported, WindowedConfig
from archzoo.layers import RopeKeys, RopeSpec, Rotary

FULL, SLIDING = (
    RopeKeys(
        theta=None, scaling=None, layer_type=kind, inert=("mrope_section", "mrope_interleaved")
    )
    for kind in ("full_attention", "sliding_attention")
)


class LayerRopeConfig(WindowedConfig):
    """The layers whose table is null have no RoPE."""

    assumed_rope: ClassVar[dict[str, Any]] = {}
    """The tables, where config.json has none."""

    rope_parameters: dict[str, Any]
    rope_scaling: None = None
    full_rope: Annotated[RopeSpec, FULL] = RopeSpec()
    sliding_rope: Annotated[RopeSpec, SLIDING] = RopeSpec()

    @model_validator(mode="before")
    @classmethod
    def _with_tables(cls, raw: Any) -> Any:
        tables = cls.assumed_rope if raw.get("rope_parameters") is None else raw["rope_parameters"]
        if isinstance(tables, dict):
            tables = {kind: _typed(table) for kind, table in tables.items()}
        return raw | {"rope_parameters": tables}

    def rotary(self, i: int) -> Rotary | None:
        types = self.layer_types
        slides = self.slides(i) if types is None else types[i] == "sliding_attention"
        kind = "sliding_attention" if slides else "full_attention"
        if kind not in self.rope_parameters:
            raise Unsupported(f"rope_parameters has no table for the layer_types entry {kind}")
        if self.rope_parameters[kind] is None:
            return None
        return Rotary(self.sliding_rope if slides else self.full_rope)


def _typed(table: Any) -> Any:
    """A table that names no type is unscaled, whatever the family's own tables are."""
    untyped = isinstance(table, dict) and not table.keys() & {"type", "rope_type", "factor"}
    return table | {"rope_type": "default"} if untyped else table
