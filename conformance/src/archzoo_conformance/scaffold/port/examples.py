"""Tiny configs for a family: one near its defaults, and as few more as switch every option."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from transformers.activations import ACT2CLS

from archzoo import ArchzooError
from archzoo_conformance.keys import values
from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.edits import Changes, Config, edited, leaves
from archzoo_conformance.keys.runs import Run
from archzoo_conformance.scaffold.port import roles
from archzoo_conformance.scaffold.port.family import ROPE_KINDS, Family, is_rope

_THETA = 100.0
_MOST_BLOCKS = 6
_DEEP = 8
_OF_MOE = re.compile(r"expert|groups")
_INDICES = re.compile(r"(?<!rope)_(layers|layer_ids|layer_indices)$")


@dataclass(frozen=True)
class Examples:
    configs: list[Config]
    """The first is the base of the others."""
    runs: list[Run]
    moving: set[str]
    """The keys that were seen to change the logits or the tensors."""
    moves: list[Changes]
    """The options, one by one."""


def examples_of(family: Family) -> Examples:
    tiny = next((config for config in _guesses(family) if family.run(config)), None)
    if tiny is None:
        raise ArchzooError(
            f"found no tiny config that {family.model_class.__name__} runs ({family.failure}); "
            "leave out --from to start from a Llama-style model"
        )
    configs, moves = _switched(family, tiny)
    runs = [run for run in map(family.run, configs) if run]
    return Examples(configs, runs, {name for changes in moves for name in changes}, moves)


def probes(family: Family, examples: Examples) -> Iterator[Config]:
    """What the examples would hide of a near match: a deeper model, and each key changed alone."""
    tiny, run = examples.configs[0], examples.runs[0]
    if family.run(deeper := _deeper(tiny)):
        yield deeper
    groups = [[changes] for changes in examples.moves]
    groups += [
        group for name in run.keys if _is_option(name) for group in values.options(name, run)
    ]
    for choices in groups:
        if (changes := _first_moving(family, tiny, tiny, choices)) is not None:
            yield edited(tiny, changes)


def _deeper(tiny: Config) -> Config:
    depths = {name: _DEEP for name in tiny if roles.role_of(name).name == "depth"}
    lists = {
        k: v for k, v in tiny.items() if isinstance(v, list) and len(v) in map(tiny.get, depths)
    }
    return tiny | depths | {name: (items * _DEEP)[:_DEEP] for name, items in lists.items()}


def _guesses(family: Family) -> Iterator[Config]:
    """Families tie their sizes together in their own ways, so there are many to try."""
    keys = {name: key for name, key in family.keys.items() if not roles.is_for_training(name)}
    sizes = _sizes(keys) | _special_tokens(family)
    unset = {
        name: tiny
        for name, key in keys.items()
        if key.value is None and "list" not in key.hint
        if (tiny := roles.role_of(name).tiny) is not None
    }
    ungrouped = {name: 4 for name in sizes if roles.role_of(name).name == "KV heads"}
    patterns, rope = _patterns(family), _rope(family.rope)
    indices = {
        name: [0]
        for name, key in keys.items()
        if "list[int]" in key.hint and _INDICES.search(name) and name not in patterns
    }
    bases = [
        edited({}, sizes | more | lists | rope)
        for lists in (patterns | indices, *(patterns | {n: [0]} for n in indices), patterns, {})
        for more in ({}, ungrouped, unset, unset | ungrouped)
    ]
    yield from bases
    if not rope and "layer_types" in keys:  # a table for each type may be required
        tables = {
            kind: {"rope_type": "default", "rope_theta": _THETA}
            for kind in keys["layer_types"].value or ()
        }
        yield from (base | {"rope_parameters": tables} for base in bases)
    for base in bases[-8], bases[-7], bases[-4]:
        for name, key in keys.items():
            if type(size := base.get(name, key.value)) is int:
                others = dict.fromkeys((size // 2 or 1, 2 * size, 1, 3 * size, 4 * size))
                yield from (base | {name: other} for other in others)
            elif key.value is None and "list[str]" in key.hint:
                yield from (base | {name: list(pair)} for pair in product(key.strings, repeat=2))
            elif isinstance(key.value, list):
                yield base | {name: _with_ones(key.value)}


def _with_ones(value: Any) -> Any:
    """A list that says how often to repeat a pattern, with the pattern once."""
    if isinstance(value, list):
        return [_with_ones(item) for item in value]
    return 1 if type(value) is int else value


def _sizes(keys: dict[str, Key]) -> Config:
    """A size that transformers derives from others is left to it."""
    sizes: Config = {}
    for name, key in keys.items():
        role = roles.role_of(name)
        if type(size := key.default) is int and "float" not in key.hint:
            if (tiny := roles.shrunk(name, size)) != size or role.name:
                sizes[name] = tiny
        elif role.tiny is None or "list" in key.hint:
            continue
        elif role.name == "KV heads" or _OF_MOE.search(role.name) or role.name == "value size":
            sizes[name] = role.tiny
    return sizes


def _special_tokens(family: Family) -> Config:
    """The check sets them to None, which some families refuse."""
    required = (name for name, key in family.keys.items() if key.hint and "None" not in key.hint)
    return {name: 0 for name in required if name.endswith("_token_id")}


def _patterns(family: Family) -> Config:
    """The per-layer lists, cut down to one block of each kind that the default config has."""
    depths = {n: k.value for n, k in family.keys.items() if roles.role_of(n).name == "depth"}
    lists = {
        name: key.value
        for name, key in family.keys.items()
        if isinstance(key.value, list) and len(key.value) in depths.values()
        if any(item != key.value[0] for item in key.value)
    }
    blocks = zip(*lists.values(), strict=False)
    kinds = list({json.dumps(kind): kind for kind in blocks}.values())[:_MOST_BLOCKS]
    if len(kinds) < 2:
        return {}
    changes: Config = dict.fromkeys(depths, len(kinds))
    for name, items in zip(lists, zip(*kinds, strict=True), strict=True):
        changes[name] = [roles.shrunk(name, item) if type(item) is int else item for item in items]
    return changes


def _rope(table: dict[str, Any], own_kinds: bool = False) -> Config:
    """A small base, and a short original length, make RoPE matter within a few dozen tokens.

    Without `own_kinds`, a kind of RoPE that `RopeSpec` lacks gives way to the plain one.
    """
    if not table:
        return {}
    if table.get("rope_type") == "default":
        return {"rope_theta": _THETA}
    return {"rope_parameters": _small_table(table, own_kinds)}


def _small_table(table: dict[str, Any], own_kinds: bool, theta: float = _THETA) -> dict[str, Any]:
    if not own_kinds and table.get("rope_type", "default") not in ROPE_KINDS:
        return {"rope_type": "default", "rope_theta": theta}
    small = {"rope_theta": theta, "original_max_position_embeddings": 16}
    return {
        key: _small_table(value, own_kinds, theta / (1 + place))
        if isinstance(value, dict)
        else small.get(key, value)
        for place, (key, value) in enumerate(table.items())
        if key not in ("type", "max_position_embeddings")
    }


def _switched(family: Family, tiny: Config) -> tuple[list[Config], list[Changes]]:
    """Each option joins the first example in which it matters, or else starts another.

    One that matters in none is tried again at the end, since a later one may have enabled it.
    """
    configs, moves = [tiny], []
    base = family.run(tiny)
    assert base is not None
    pending = list(_options(family, base, tiny))
    if (table := _rope(family.rope, own_kinds=True)) != _rope(family.rope):
        pending.append(("rope_parameters", [table]))
    for again in False, True:
        for name, choices in list(pending):
            for index in range(1, len(configs) + (not again)):
                config = configs[index] if index < len(configs) else tiny
                if (changes := _first_moving(family, tiny, config, choices)) is not None:
                    configs[index : index + 1] = [edited(config, changes)]
                    pending.remove((name, choices))
                    moves.append(changes)
                    break
    return configs, moves


def _is_option(name: str) -> bool:
    """Some families store their weights as multiples of `initializer_range`."""
    inert = roles.is_for_training(name) and name != "initializer_range"
    return not (inert or roles.is_not_causal(name) or is_rope(name))


def _options(family: Family, run: Run, tiny: Config) -> Iterator[tuple[str, list[Changes]]]:
    """Switches, constants, modes and unset sizes. The check varies the rest by itself."""
    stated = dict(leaves(tiny))
    for name, key in sorted(run.keys.items(), key=lambda item: type(item[1].value) is not bool):
        role, value = roles.role_of(name), key.value
        if not _is_option(name):
            continue
        if type(value) is int and value == 0:
            yield name, [{name: role.tiny or 1}]
        elif name in stated and not isinstance(value, list):
            unset = family.run(edited(tiny, {name: None})) if "None" in key.hint else None
            if unset and unset.shapes.keys() - run.shapes.keys():
                yield name, [{name: None}]
        elif role.name == "head size":
            yield name, [{name: 32}]
        elif value is None and role.tiny is not None and "list" not in key.hint:
            yield name, [{name: role.tiny}]
        elif role.name == "epsilon":
            yield name, [{name: 0.01}]
        elif isinstance(value, str) and value not in ACT2CLS:
            yield from ((name, [{name: other}]) for other in key.strings if other != value)
        elif isinstance(value, list) and value and key.strings:
            new = (other for other in key.strings if other not in value)
            yield from ((name, [{name: [other, *value[1:]]}]) for other in new)
        elif (value is None and key.hint) or isinstance(value, bool | float):
            yield name, next(iter(values.options(name, run)), [])[:2]


def _first_moving(
    family: Family, tiny: Config, config: Config, choices: list[Changes]
) -> Changes | None:
    before = family.run(config)
    assert before is not None
    for changes in choices:
        if any(config.get(key) != tiny.get(key) for key in changes):
            return None  # this example has another of the key's modes
        changed = edited(config, changes)
        if (run := family.run(changed)) and (run.shapes != before.shapes or run.differs(before)):
            return changes
    return None
