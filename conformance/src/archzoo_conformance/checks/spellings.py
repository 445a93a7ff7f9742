"""One config under its other spellings: as transformers saves it, and as people then edit it."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from archzoo_conformance.checks import variants
from archzoo_conformance.comparison import PLAIN, compare
from archzoo_conformance.errors import Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import TinyCheckpoint

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
"""Model cards tell people to add this to config.json, for a longer context."""


def cases(examples: variants.Examples) -> variants.Cases:
    """Each example as transformers saves it today, and with the RoPE keys of version 4."""
    if not library.has_class(examples[0][1].architecture.model_type):
        yield "", _no_spellings
        return
    for label, tiny in examples:
        yield f"{label} as transformers saves it", partial(_as_saved, tiny)
        rope = tiny.config.get("rope_parameters")
        if isinstance(rope, Mapping) and "rope_theta" in rope:
            old = _old_rope(tiny.config, dict(rope))
            yield f"{label} with the old RoPE keys", partial(variants.compare, tiny, old)
    label, tiny = examples[0]
    if "rope_theta" in (getattr(tiny.native, "rope_parameters", None) or {}):
        extended = _saved(tiny) | {"rope_scaling": _YARN}
        yield (
            f"{label} as saved, with rope_scaling added",
            partial(variants.compare, tiny, extended),
        )


def _saved(tiny: TinyCheckpoint) -> dict[str, Any]:
    return dict(json.loads((tiny.native or library.parse(tiny.raw)).to_json_string()))


def _as_saved(tiny: TinyCheckpoint) -> Result:
    """It is the same model as the example, so the plugin may not refuse it."""
    saved = _saved(tiny)
    with tiny.variant(saved, tiny.tensors) as respelt:
        result = compare(respelt.load(PLAIN), tiny.oracle, variants.one_prefill(tiny))
    return result.model_copy(update={"config": saved})


def _no_spellings() -> Result:
    raise Skip("transformers has no config class for this family, so it has no newer spelling")


def _old_rope(config: Mapping[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    old = {key: value for key, value in config.items() if key != "rope_parameters"}
    old |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    return old | {"rope_scaling": None if kind == "default" else {"type": kind, **rope}}
