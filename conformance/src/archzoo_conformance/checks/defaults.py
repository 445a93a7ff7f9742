"""A key that is left out means to the plugin what it means to the reference."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import MISSING
from functools import partial
from typing import Any

from archzoo import Architecture, ArchzooError, testing
from archzoo_conformance import structure
from archzoo_conformance.checks import variants
from archzoo_conformance.errors import Skip, one_line
from archzoo_conformance.keys import values
from archzoo_conformance.keys.contexts import Finding, resized
from archzoo_conformance.keys.edits import DELETED, Config, describe, edited, leaves
from archzoo_conformance.keys.runs import Run
from archzoo_conformance.keys.search import Search
from archzoo_conformance.oracles import library
from archzoo_conformance.oracles.select import Reference
from archzoo_conformance.results import Result
from archzoo_conformance.tiny_checkpoint import MAX_PARAMETERS, TinyCheckpoint, full_config

_BLOCKS = 41
"""For a layer pattern's default. Nothing is run at this depth."""
_MOST_BLOCKS = 256
"""A larger number is no layer's."""


def cases(search: Search) -> variants.Cases:
    yield from _deletions(search.examples)
    yield from _table_without_a_base(*search.examples[0])
    if search.base.native is not None or search.base.reference.stands_in:
        yield "the family's default config", partial(_default_config, search.base)
    elif _has_every_default(search.base):
        yield "the plugin's default config", partial(_own_default_config, search.base)
    yield "each default, stated and left out", partial(_stated_defaults, search)


def _deletions(examples: variants.Examples) -> variants.Cases:
    """Each key but the sizes is deleted in turn, from the first example that has it."""
    seen = set()
    for label, tiny in examples:
        tables = {key: value for key, value in tiny.config.items() if key.startswith("rope_")}
        for key, value in (dict(leaves(tiny.config)) | tables).items():
            config = edited(tiny.config, {key: DELETED})
            if key not in seen and _can_go(tiny, key, value, config):
                yield f"{label} without {key}", partial(variants.compare, tiny, config)
            seen.add(key)


def _table_without_a_base(label: str, tiny: TinyCheckpoint) -> variants.Cases:
    """Given no RoPE table, a family may take one of its own, whose base hides the default."""
    table = tiny.is_native and getattr(tiny.native, "rope_parameters", None)
    stated = tiny.config.get("rope_parameters") or tiny.config.get("rope_scaling")
    if table and "rope_theta" in table and table.get("rope_type") != "default" and not stated:
        config = edited(tiny.config, {"rope_parameters": json.loads(json.dumps(table))})
        unstated = "rope_theta", "rope_scaling", "rope_parameters.rope_theta"
        config = edited(config, dict.fromkeys(unstated, DELETED))
        yield f"{label} with its RoPE table but no base", partial(variants.compare, tiny, config)


def _can_go(tiny: TinyCheckpoint, key: str, value: Any, without: Config) -> bool:
    """Sizes stay, and so do the keys that a kind of RoPE scaling cannot do without."""
    if key in ("model_type", "architectures"):
        return False
    if type(value) is not int and not re.search(r"rope_\w+\.", key):
        return True
    try:
        plan = testing.blueprint(tiny.architecture, without)
    except Exception as error:  # a crash is left for the case to report
        return not isinstance(error, ArchzooError)
    before, after = (sum(p.numel() for p in x.module.parameters()) for x in (tiny.plan, plan))
    return after <= min(2 * before, MAX_PARAMETERS)


def _no_keys(tiny: TinyCheckpoint) -> Config:
    return {name: tiny.raw[name] for name in ("model_type", "architectures")}


def _has_every_default(tiny: TinyCheckpoint) -> bool:
    return not any(f.is_required() for f in tiny.architecture.config.model_fields.values())


def _own_default_config(tiny: TinyCheckpoint) -> Result:
    """Where transformers has no config class, the plugin's own defaults stand for the family's."""
    try:
        testing.blueprint(tiny.architecture, _no_keys(tiny))
    except ArchzooError as error:
        return Result(status="failed", reason=f"the plugin refuses its default config: {error}")
    return Result(status="passed")


def _default_config(tiny: TinyCheckpoint) -> Result:
    """At full size, on the meta device: with no key at all, and with all as transformers saves."""
    parsed = library.parse(names := _no_keys(tiny))
    result = Result(status="failed", reference=tiny.oracle.name)
    plans = []
    for config in names, json.loads(parsed.to_json_string()):
        try:
            plans.append(testing.blueprint(tiny.architecture, config))
        except Exception as error:  # the plugin's code
            library.skeleton(parsed)  # a default config that the reference cannot build is skipped
            how = "refuses" if isinstance(error, ArchzooError) else "fails on"
            result.reason = f"the plugin {how} its family's default config: {one_line(error)}"
            result.config = config
            return result
    limits = [plan.config.max_position_embeddings for plan in plans]
    found = structure.difference(plans[0].module, plans[1].module)
    if found is None and limits[0] != limits[1]:
        found = "max_position_embeddings is {}, not {}".format(*limits)
    if found is None and tiny.is_native:
        found = _other_size(plans[0], parsed)
    if found is None:
        return Result(status="passed", reference=tiny.oracle.name)
    result.reason = f"the plugin's default model is not the reference's: with no key given, {found}"
    return result


def _other_size(plan: testing.Blueprint, parsed: Any) -> str | None:
    """A tensor that both sides know by one name, and size differently."""
    try:
        theirs = library.skeleton(parsed).state_dict()
    except Skip:
        return None
    for name, role in testing.roles(plan).items():
        if name in theirs and math.prod(role.shape) != theirs[name].numel():
            return f"{name} has the shape {list(role.shape)}, not {list(theirs[name].shape)}"
    return None


def _stated_defaults(search: Search) -> Result:
    """Stating a default must change nothing, wherever the key matters.

    The check `keys` shows that the plugin follows a stated value. So this proves defaults that no
    tiny model could run, such as a window of 4096 or the sizes.
    """
    wrong = []
    findings = [*search.outcome.findings, *search.length_limit()]
    for finding in {f.key: f for f in reversed(findings)}.values():
        for absent, default, declared in _defaults(search, finding):
            found = _difference(search.base.architecture, absent, finding.key, default, declared)
            if found is not None:
                wrong.append(f"{describe({finding.key: default}):.200} (without the key, {found})")
                break
    reason = f"the plugin's defaults differ from the reference's {'; '.join(wrong)}"
    status: Any = "failed" if wrong else "passed"
    return Result(
        status=status, reason=reason if wrong else None, reference=search.base.oracle.name
    )


def _defaults(search: Search, finding: Finding) -> Iterator[tuple[Config, Any, bool]]:
    """A config without the key, a value that it then has, and whether that is the declared one."""
    name, run, base = finding.key, search.run(finding.context), search.base
    key = run.keys[name]
    absent = full_config(base.architecture, finding.context.config)
    absent = edited(absent, dict.fromkeys((name, *key.aliases), DELETED))
    if key.default is not MISSING:
        default = list(key.default) if isinstance(key.default, tuple) else key.default
        if not base.is_native or _same_to_reference(base, absent, name, default):
            yield absent, default, True
            numbers = default if isinstance(default, list) else [default]
            last = max((n for n in numbers if type(n) is int and n < _MOST_BLOCKS), default=0)
            if name != values.depth_key(run) and last >= values.depth(run):  # it may count layers
                deep = _at_depth(absent, run, last + 2)
                if not base.is_native or _same_to_reference(base, deep, name, default):
                    yield deep, default, True
    if base.is_native and "." not in name and key.default in (None, MISSING):
        if isinstance(key.value, list):
            absent = _at_depth(absent, run, _BLOCKS)
        derived = (_resolved(base, absent) or {}).get(name)
        if derived is not None and _same_to_reference(base, absent, name, derived):
            yield absent, derived, False


def _at_depth(config: Config, run: Run, blocks: int) -> Config:
    if (name := values.depth_key(run)) is None:
        return config
    deep = config | {name: blocks} | next(resized(config, values.depth(run), blocks))
    return edited(deep, dict.fromkeys(run.keys[name].aliases, DELETED))


def _resolved(base: TinyCheckpoint, config: Config) -> Config | None:
    try:
        parsed = Reference(base.architecture, config, base.tensors).parsed
    except Skip:
        return None
    return edited(json.loads(parsed.to_json_string(use_diff=False)), {"_name_or_path": DELETED})


def _same_to_reference(base: TinyCheckpoint, absent: Config, name: str, value: Any) -> bool:
    first, second = _resolved(base, absent), _resolved(base, edited(absent, {name: value}))
    return (
        first is not None
        and second is not None
        and first | {k: second.get(k) for k in first} == first
    )


def _difference(
    architecture: Architecture, absent: Config, name: str, default: Any, declared: bool
) -> str | None:
    """A refusal is no misreading, unless it shows that the plugin's own default is another."""
    configs = absent, edited(absent, {name: default})
    try:
        ours = testing.parse(architecture, absent)
    except ArchzooError:
        return None
    try:
        theirs = testing.parse(architecture, configs[1])
    except ArchzooError:
        return "it accepts a config that it refuses with it" if default is not None else None
    if ours == theirs:
        return None
    stated = dict(leaves(theirs.model_dump()))
    for field, value in leaves(ours.model_dump()):
        numbers = all(type(x) in (int, float) for x in (value, stated.get(field)))
        if declared and numbers and value != stated[field]:
            return f"it takes {value}"
    modules, refusals = [], []
    for config in configs:
        try:
            modules.append(testing.blueprint(architecture, config).module)
        except ArchzooError as error:
            refusals.append(str(error))
    if len(refusals) == 1:
        return f"only one of the two is refused: {refusals[0]}"
    # None may stand for a factor of 1 or for no limit, but hardly for a limit of 7.
    strict = declared and type(default) in (int, float) and default not in (1, math.inf)
    return None if refusals else structure.difference(modules[0], modules[1], strict)
