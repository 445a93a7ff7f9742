"""A config means to the plugin what it means to the reference: keys absent, changed or respelt."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from archzoo import ArchzooError, testing
from archzoo_conformance.checks import edits, variants
from archzoo_conformance.comparison import PLAIN, compare
from archzoo_conformance.errors import Skip
from archzoo_conformance.oracles import library
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import MAX_PARAMETERS, TinyCheckpoint

Examples = Sequence[tuple[str, TinyCheckpoint]]


def defaults(examples: Examples) -> variants.Cases:
    """Each key but the sizes is deleted in turn, from the first example that has it."""
    seen = set()
    for label, tiny in examples:
        tables = {key: value for key, value in tiny.config.items() if key.startswith("rope_")}
        for key, value in (dict(edits.leaves(tiny.config)) | tables).items():
            config = edits.edited(tiny.config, {key: edits.DELETED})
            if key not in seen and _can_go(tiny, key, value, config):
                yield f"{label} without {key}", partial(variants.compare, tiny, config)
            seen.add(key)
    label, tiny = examples[0]
    if tiny.native is not None:
        yield "defaults as transformers declares them", partial(_declared_defaults, tiny)


def keys(examples: Examples) -> variants.Cases:
    """Each switch, constant and activation is changed in turn, even if the plugin ignores it."""
    tried: dict[str, tuple[str, TinyCheckpoint, Any]] = {}
    for label, tiny in reversed(examples):
        stated = dict(edits.leaves(tiny.config))
        for key, values in edits.alternatives(tiny).items():
            if key in stated or key not in tried:
                tried[key] = label, tiny, values[0]
    for key, (label, tiny, value) in tried.items():
        config = edits.edited(tiny.config, {key: value})
        yield f"{label} with {key}={json.dumps(value)}", partial(variants.compare, tiny, config)


def spellings(examples: Examples) -> variants.Cases:
    """Each example as transformers saves it today, and with the rotary keys of version 4."""
    if not library.has_class(examples[0][1].architecture.model_type):
        yield "", _no_spellings
        return
    for label, tiny in examples:
        yield f"{label} as transformers saves it", partial(_as_saved, tiny)
        rope = tiny.config.get("rope_parameters")
        if isinstance(rope, Mapping) and "rope_theta" in rope:
            old = _old_rotary(tiny.config, dict(rope))
            yield f"{label} with the old rotary keys", partial(variants.compare, tiny, old)


def _as_saved(tiny: TinyCheckpoint) -> Result:
    """It is the same model as the example, so the plugin may not refuse it."""
    saved = json.loads((tiny.native or library.parse(tiny.raw)).to_json_string())
    with TinyCheckpoint(tiny.architecture, saved, tiny.seed, tiny.tensors) as respelt:
        result = compare(respelt.load(PLAIN), tiny.oracle, variants.one_prefill(tiny))
    return result.model_copy(update={"config": saved})


def _no_spellings() -> Result:
    raise Skip("transformers has no config class for this family, so it has no newer spelling")


def _old_rotary(config: Mapping[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    old = {key: value for key, value in config.items() if key != "rope_parameters"}
    old |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    return old | {"rope_scaling": None if kind == "default" else {"type": kind, **rope}}


def _can_go(tiny: TinyCheckpoint, key: str, value: Any, without: Mapping[str, Any]) -> bool:
    """Sizes stay, and so do the keys that a kind of rotary scaling cannot do without."""
    if type(value) is not int and not re.search(r"rope_\w+\.", key):
        return True
    try:
        plan = testing.blueprint(tiny.architecture, without)
    except ArchzooError:
        return False
    before, after = (sum(p.numel() for p in x.module.parameters()) for x in (tiny.plan, plan))
    return after <= min(2 * before, MAX_PARAMETERS)


def _declared_defaults(tiny: TinyCheckpoint) -> Result:
    """Stating transformers' default must change nothing in the model's structure.

    This finds what no short sequence can show, such as a window of 4096 or the default sizes.
    """
    wrong, spellings = [], testing.spellings(tiny.architecture)
    for name, field in edits.reference_fields(tiny).items():
        if field.default is dataclasses.MISSING or field.default is None:
            continue
        names = next((names for names in spellings.values() if name in names), [])
        absent = edits.edited(tiny.raw, dict.fromkeys({*names} & {*tiny.raw}, edits.DELETED))
        if names and not _same_model(tiny, absent, absent | {name: field.default}):
            wrong.append(f"{name}={field.default!r}")
    reason = f"the plugin's defaults differ from the reference's {', '.join(wrong)}"
    return Result(
        status="failed" if wrong else "passed",
        reason=reason if wrong else None,
        reference=tiny.oracle.name,
    )


def _same_model(tiny: TinyCheckpoint, *configs: Mapping[str, Any]) -> bool:
    try:
        first, second = (testing.parse(tiny.architecture, config) for config in configs)
        if first == second:
            return True
        plans = [testing.blueprint(tiny.architecture, config) for config in configs]
    except ArchzooError:
        return True  # a refusal is no misreading
    return len({(repr(p.module), p.config.max_position_embeddings) for p in plans}) == 1
