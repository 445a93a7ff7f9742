"""The values worth trying for a key, from its type and its present value.

None needs to be valid, or to make a difference: the reference is asked.
"""

import math
import re
from typing import Any

from transformers.activations import ACT2CLS

from archzoo_conformance.keys.catalog import Key
from archzoo_conformance.keys.edits import Changes
from archzoo_conformance.keys.runs import Run
from archzoo_conformance.oracles import library

Options = list[Changes]
"""Ways to test one thing, the most telling first. The first that moves the logits will do."""

_ACTIVATIONS = "relu", "gelu", "silu"
_MOST_STRINGS = 6
_PASSED = 24
"""A length that the sequences pass."""
_TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64}
_SCALINGS: dict[str, Changes] = {
    "default": {},
    "linear": {"factor": 2.5},
    "dynamic": {"factor": 3.0},
    "yarn": _TRAINED,
    "llama3": _TRAINED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {"original_max_position_embeddings": 64},  # its factor follows from the lengths
}
"""transformers' kinds of RoPE scaling, with the keys that each requires."""
_OPTIONAL: dict[str, Changes] = {
    "yarn": {"attention_factor": 0.75, "beta_fast": 4.0, "beta_slow": 0.25},
    "longrope": {"attention_factor": 0.75},
}
OF_A_SCALING = library.ROPE_TYPES.keys() - {"rope_theta", "partial_rotary_factor", "mrope_section"}


def options(name: str, run: Run) -> list[Options]:
    """One list for each thing to test, such as a limit's two ends or each string that is known."""
    key = run.keys[name]
    if name == "rope_scaling":
        tables = [{"rope_type": kind, **_SCALINGS[kind]} for kind in ("linear", "yarn")]
        longrope = {"rope_type": "longrope", **_SCALINGS["longrope"]}
        tables += [longrope | _factors(pairs) for pairs in run.rope_pairs]
        own = {  # the family's own keys of the table, which it may require
            field: its.value
            for table, _, field, its in ((*n.partition("."), k) for n, k in run.keys.items())
            if table == "rope_parameters" and "." not in field and its.value is not None
            if field and field not in library.ROPE_TYPES
        }
        return [_also_beside(key, name, [{name: own | table} for table in tables])]
    if name == "layer_types" and key.value is None:
        kinds = ["sliding_attention", "full_attention"] * depth(run)
        return [[{name: kinds[: depth(run)]}]]
    if name == "rope_parameters":  # only a plugin's own reference leaves it whole
        return [[{name: {"rope_type": "default", "rope_theta": 1.5}}]]
    if name.endswith(".rope_type"):
        table = name.rpartition(".")[0]
        return [_also_beside(key, table, group) for group in _scalings(table, run)]
    if key.value is None and (others := _tables_beside(name, run)):
        return [[{name: table} for table in others]]
    if key.value is None and not key.hint and name.endswith(("_dim", "_size")):
        key = key._replace(hint="int")
    if key.value is None and not key.hint and name.startswith(("use_", "is_", "has_")):
        key = key._replace(hint="bool")
    groups = _unset(key, depth(run)) if key.value is None else _others(key)
    groups += _of_another_type(key, depth(run))
    if key.value is not None and "None" in key.hint and not name.startswith("rope_parameters."):
        groups.append([None])
    return [[{name: value} for value in group] for group in groups if group]


def guesses(name: str, run: Run) -> Options:
    """Values to give many keys at once, in case they matter only together.

    A large default may be a size, a length or a count of layers, so integers shrink three ways.
    """
    key = run.keys[name]
    if type(key.value) is int and not _is_float(key):
        small = {1: (2, 2, 2), 2: (1, 3, 1)}
        numbers = small.get(key.value, (_shrunk(key.value), 2, 1))
        return [{name: 1 if n == key.value else n} for n in numbers]
    groups = options(name, run)
    if len(groups) > 1 and all(isinstance(group[0].get(name), str) for group in groups):
        return [group[0] for group in groups]
    return next(iter(groups), [])


def depth_key(run: Run) -> str | None:
    usual = r"(n|num)_(hidden_)?layers?"
    named = [name for name, key in run.keys.items() if "num_hidden_layers" in (name, *key.aliases)]
    named += [name for name in run.keys if re.fullmatch(usual, name)]
    return min(named, key=lambda name: run.keys[name].inherited, default=None)


def length_key(run: Run) -> str:
    usual = "max_position_embeddings"
    return next((name for name, key in run.keys.items() if usual in key.aliases), usual)


def depth(run: Run) -> int:
    """The number of blocks, which is the length of the per-layer lists."""
    blocks = {found[1] for name in run.shapes if (found := re.search(r"\.(\d+)\.", name))}
    return len(blocks)


def _others(key: Key) -> list[list[Any]]:
    value = key.value
    if isinstance(value, bool):
        return [[not value]]
    if isinstance(value, int | float):
        return [_floats(value) if _is_float(key) else _integers(int(value))]
    if isinstance(value, str):
        return _strings(value, key.strings)
    return _lists(value, key.strings) if isinstance(value, list) else []


def _of_another_type(key: Key, layers: int) -> list[list[Any]]:
    """A key may take a number or one for each layer, or a name in place of a number or a switch."""
    value, kinds = key.value, set(re.findall(r"\w+", re.sub(r"\[.*?\]+", "", key.hint)))
    groups: list[list[Any]] = []
    if type(value) in (int, float) and "list" in kinds:
        groups.append([[value] * (layers - 1) + [other] for other in _others(key)[0][:3]])
    if isinstance(value, list) and value and kinds & {"int", "float"}:
        groups.append(_others(Key(value[-1]))[0][:3])
    if isinstance(value, int | float) and "str" in kinds:
        groups += [[string] for string in list(dict.fromkeys(key.strings))[:_MOST_STRINGS]]
    return groups


def _unset(key: Key, layers: int) -> list[list[Any]]:
    """By the first type that the annotation names. Without one, any type may be the right one."""
    found = re.search(r"Literal|list|tuple|Sequence|bool|float|int|str|dict", key.hint)
    strings = [[string] for string in key.strings[:_MOST_STRINGS]]
    if key.fields and (found is None or found[0] == "dict"):
        return [
            [{field: value} for value in (3, -1.0, False, [1] * layers)] for field in key.fields
        ]
    if len(key.strings) > 1 and all(len(string) == 1 for string in key.strings):
        pattern = "".join(key.strings) * layers  # a letter for each layer
        return [[pattern[:layers], pattern[1 : layers + 1]]]
    if found is None:
        return strings or [[8, 0.5, True, False, 2, [0] * layers]]
    if found[0] in ("list", "tuple", "Sequence"):
        if "str" in key.hint:
            return [[[key.strings[0]] * layers]] if key.strings else []
        if "float" in key.hint:
            return [[[0.5 + i / 4 for i in range(count)] for count in (layers, 2)]]
        return [[[1], [0], [(i + 1) % 2 for i in range(layers)], [8] * layers]]
    if found[0] == "int" and "float" not in key.hint:
        return [[8, 2, 3, 16]]
    if found[0] in ("int", "float"):
        return [[0.5, 2.0]]
    by_type: dict[str, list[list[Any]]] = {"bool": [[True, False]], "dict": []}
    return by_type.get(found[0], strings or [["relu"]])


def _is_float(key: Key) -> bool:
    return isinstance(key.value, float) or "float" in key.hint


def _floats(value: float) -> list[float]:
    """Limits and caps must be small to bind, and an epsilon large."""
    if abs(value) > 4:
        return [1.5, 0.5] if math.isinf(value) else [1.5, value / 2]
    return [value / 2, value * 2, value / 8] if abs(value) > 0.01 else [0.05 if value else 0.5, 2.0]


def _integers(value: int) -> list[int]:
    if value < 16:
        found = [2 * value, value + 1, value // 2, value - 1, 2, 1, 3]
    else:
        found = [value * 3 // 2] * (value <= 128) + [_shrunk(value), 2 * value, value // 2, 2]
    return [other for other in dict.fromkeys(found) if other > 0 and other != value]


def _shrunk(value: int) -> int:
    """A power of two near the root, so that sizes keep their order and still divide each other."""
    return min(32, 1 << math.ceil(math.log2(value) / 2)) if value > 1 else 2


def _strings(value: str, known: tuple[str, ...]) -> list[list[Any]]:
    if value in ACT2CLS:
        first, *rest = (name for name in _ACTIVATIONS if name != value)
        return [[first], rest]
    others = [[string] for string in known if string != value][:_MOST_STRINGS]
    patterns = [pattern for pattern in (value[::-1], value[1:] + value[:1]) if pattern != value]
    return others or [patterns]  # it may have a letter for each layer


def _lists(value: list[Any], known: tuple[str, ...]) -> list[list[Any]]:
    groups: list[list[Any]]
    if not value:
        return [[[1], [0]]]
    if all(isinstance(item, str) for item in value):
        moved = [value[::-1], value[1:] + value[:1], value[-1:] + value[:-1]]
        new = [string for string in known if string not in value][:_MOST_STRINGS]
        groups = [moved, *([[s, *value[1:]], [*value[:-1], s]] for s in new)]
    elif all(item in (0, 1) and not isinstance(item, float) for item in value):
        flipped = [type(item)(not item) for item in value]  # flags, or else indices
        groups = [[[flipped[0], *value[1:]], [*value[:-1], flipped[-1]], value[1:]]]
    elif all(isinstance(item, int | float) for item in value):
        first, last = (_others(Key(item))[0][:2] for item in (value[0], value[-1]))
        groups = [[[item, *value[1:]] for item in first], [[*value[:-1], item] for item in last]]
        groups[0] += [value[::-1], value[1:]]
        groups[1] += [[*value[:-1], 0.5]] * isinstance(value[-1], float)
    else:
        groups = [[value[::-1]]]
    if all(type(item) is int for item in value):  # some layers, or for each layer one of them
        if value == sorted(set(value)):
            groups[-1].append(value[:-1])
        if all(item <= index for index, item in enumerate(value)):
            groups[-1].append(list(range(len(value))))
    return [[other for other in group if other != value] for group in groups]


def _scalings(table: str, run: Run) -> list[Options]:
    """The whole table changes with its kind. Keys that no kind has are the family's, and stay."""
    prefix, old = f"{table}.", {}
    for name, key in run.keys.items():
        if name.startswith(prefix) and key.value is not None:
            old[name.removeprefix(prefix)] = key.value
    kept = {name: value for name, value in old.items() if name not in OF_A_SCALING}
    groups: list[Options] = []
    for kind, required in _SCALINGS.items():
        new = {"rope_type": kind} | kept | required
        if kind == "longrope":  # once with its short factors in use, and once with its long ones
            for own in new, new | {"original_max_position_embeddings": _PASSED}:
                tables = [own | _factors(pairs) for pairs in run.rope_pairs]
                # A reference may be known to be wrong where the two differ.
                tables += [t | {"long_factor": t["short_factor"]} for t in tables]
                groups.append([{table: its} for its in tables])
        elif kind != old.get("rope_type"):
            limit = {length_key(run): _PASSED} if kind == "dynamic" else {}
            groups.append([{table: new, **limit}])
        if kind == "yarn":
            groups.append([{table: new | {"mscale": 1.5, "mscale_all_dim": 0.75}}])
        if kind in _OPTIONAL and "." in table:  # the keys are changed one by one in one table only
            factors = [_factors(pairs) for pairs in run.rope_pairs] if kind == "longrope" else [{}]
            groups.append([{table: new | _OPTIONAL[kind] | own} for own in factors])
    return [group for group in groups if group]


def _also_beside(key: Key, table: str, options: Options) -> Options:
    """The options, and then the same with a number for each of the family's own keys."""
    own = {name: 1.25 + index / 4 for index, name in enumerate(key.beside)}
    more = [option | {table: own | option[table]} for option in options]
    return options + [option for option in more if option not in options]


def _tables_beside(name: str, run: Run) -> list[Changes]:
    """For a layer type that has no RoPE table, those of the other types."""
    top, _, kind = name.partition(".")
    tables = run.tables.get(top, {}) if top == "rope_parameters" else {}
    return [table for table in tables.values() if isinstance(table, dict) and kind in tables]


def _factors(pairs: int) -> Changes:
    return {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
